"""Dispatches a user's shader in a child process, and shows that to the judge as a backend.

Only the dispatch is sent to that process: the user's functions could not be pickled.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from texeltwin.accelerated.runtime.backend import VulkanBackend
from texeltwin.accelerated.user_shader.image_copy import image_copy
from texeltwin.accelerated.user_shader.runner import Launch, Launcher
from texeltwin.accelerated.vulkan.limits import Limits
from texeltwin.formats.case import Case
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.stopwatch import Work, timed
from texeltwin.fuzz.verdicts.finding import FoundError
from texeltwin.reference.dtypes import Array, Shape, narrow
from texeltwin.reference.errors import DeviceLostError, ValidationError
from texeltwin.reference.graph import Graph
from texeltwin.reference.layout import Layout
from texeltwin.reference.protocol import Arguments, Observation, Options

# The launcher and the set of compiled pipelines last as long as the child process does.
_launcher = functools.cache(Launcher)
_compiled = set[object]()


class CheckError(BaseException):
    """Carries an error in the user's own functions past the judge, which would blame the shader."""


def device_limits(backend: VulkanBackend) -> Limits:
    return backend.device.limits


def _dispatch(launch: Launch, backend: VulkanBackend) -> tuple[Array, Shape | None]:
    pipeline = launch.shader, launch.constants
    work = Work.RUNNING if pipeline in _compiled else Work.SLOW
    _compiled.add(pipeline)
    with timed(work):
        return _launcher(backend.device).run(launch)


@dataclass
class _ShaderProgram:
    child: ChildProcess
    launch_of: Callable[[Case], Launch]
    graph: Graph
    options: Options
    # Atomic float sums are a fair way to write a reduction.
    repeatable = False

    def observe(self, arguments: Arguments) -> Iterator[Observation]:
        try:
            launch = self.launch_of(Case(self.graph, self.options, (arguments,)))
            memory, stray = self.child.call(_dispatch, launch)
        except (FoundError, DeviceLostError, ValidationError):
            raise
        except Exception as error:
            raise CheckError from error
        name, layout = self.graph.outputs[0], launch.operands[0].layout
        yield Observation(name, layout, memory, (launch.shader,), (name,), None, stray)

    def run(self, arguments: Arguments) -> list[Array]:
        seen = next(self.observe(arguments))
        return [narrow(seen.layout.unpack(seen.memory), self.graph.bounds[seen.name].dtype)]

    def copied(self, layout: Layout, texels: Array) -> Array:
        return self.child.call(_dispatch, image_copy(layout, texels))[0]

    def prepacked(self) -> Iterator[Observation]:
        return iter(())

    def commands(self) -> tuple[()]:
        return ()

    def reset(self) -> None:
        pass

    def close(self) -> None:
        pass


class ShaderBackend:
    """A backend for graphs of the one node that the shader computes."""

    def __init__(self, child: ChildProcess, launch_of: Callable[[Case], Launch]) -> None:
        self._child, self._launch_of, self.description = child, launch_of, child.info.description

    def compile(self, graph: Graph, options: Options) -> _ShaderProgram:
        return _ShaderProgram(self._child, self._launch_of, graph, options)

    def close(self) -> None:
        pass

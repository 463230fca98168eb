"""Dispatches a user's shader in a child process, and shows that to the judge as a backend.

Only the dispatch crosses over: the user's functions could not be pickled.
"""

import functools
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from texeltwin.accelerated.user_shader.image_copy import image_copy
from texeltwin.accelerated.user_shader.runner import Launch, Launcher
from texeltwin.accelerated.vulkan.limits import Limits
from texeltwin.formats.case import Case
from texeltwin.fuzz.child_process.worker import Worker, serve
from texeltwin.fuzz.stopwatch import Work, timed
from texeltwin.fuzz.verdicts.finding import Finding, FoundError, Kind
from texeltwin.reference.dtypes import Array, narrow
from texeltwin.reference.errors import DeviceLostError, ValidationError
from texeltwin.reference.graph import Graph
from texeltwin.reference.layout import Layout
from texeltwin.reference.protocol import Arguments, Observation, Options


class CheckError(BaseException):
    """Carries an error in the user's own functions past the judge, which would blame the shader."""


class ShaderWorker(Worker):
    @functools.cached_property
    def limits(self) -> Limits:
        self._ask(None)
        limits: Limits = self._receive(self._timeout)
        return limits

    def run(self, launch: Launch, name: str) -> Observation:
        self._ask(launch)
        answer = self._receive(self._timeout)
        if isinstance(answer, Finding):
            raise FoundError(answer)
        (memory, stray), layout = answer, launch.operands[0].layout
        return Observation(name, layout, memory, (launch.shader,), (name,), None, stray)


class _ShaderProgram:
    # Atomic float sums are a fair way to write a reduction.
    repeatable = False

    def __init__(
        self, worker: ShaderWorker, dispatch: Callable[[Arguments], Observation], dtype: str
    ) -> None:
        self._worker, self._dispatch, self._dtype = worker, dispatch, dtype

    def run(self, arguments: Arguments) -> list[Array]:
        seen = self._dispatch(arguments)
        return [narrow(seen.layout.unpack(seen.memory), self._dtype)]

    def observe(self, arguments: Arguments) -> Iterator[Observation]:
        yield self._dispatch(arguments)

    def copied(self, layout: Layout, texels: Array) -> Array:
        return self._worker.run(image_copy(layout, texels), "copy").memory

    def prepacked(self) -> Iterator[Observation]:
        return iter(())

    def commands(self) -> tuple[()]:
        return ()

    def reset(self) -> None:
        pass

    def close(self) -> None:
        pass


class ShaderBackend:
    """For graphs of the one node that the shader computes."""

    def __init__(self, worker: ShaderWorker, launch: Callable[[Case], Launch]) -> None:
        self._worker, self._launch, self.description = worker, launch, worker.description

    def compile(self, graph: Graph, options: Options) -> _ShaderProgram:
        def dispatch(arguments: Arguments) -> Observation:
            try:
                launch = self._launch(Case(graph, options, (arguments,)))
                return self._worker.run(launch, graph.outputs[0])
            except FoundError:
                raise
            except Exception as error:
                raise CheckError from error

        return _ShaderProgram(self._worker, dispatch, graph.bounds[graph.outputs[0]].dtype)

    def close(self) -> None:
        pass


_launcher = functools.cache(Launcher)
_compiled = set[object]()


def _run(launch: Launch | None, backend: Any, _: Connection) -> object:
    if launch is None:
        return backend.device.limits
    work = Work.RUNNING if (launch.shader, launch.constants) in _compiled else Work.SLOW
    _compiled.add((launch.shader, launch.constants))
    try:
        with timed(work):
            return _launcher(backend.device).run(launch)
    except DeviceLostError as error:
        return Finding(Kind.DEVICE_LOST, str(error))
    except ValidationError as error:
        return Finding(Kind.VALIDATION, str(error))


if __name__ == "__main__":
    serve(_run)

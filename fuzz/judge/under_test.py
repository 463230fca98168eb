"""One build of a graph on the backend under test. Every call into that backend is made here.

The backend gets copies of all arrays, so that it cannot change what it is judged against. What it
raises becomes a finding, and so whatever is raised elsewhere in the judge is our own fault.
"""

import contextlib
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from texeltwin.fuzz.judge.overlap import Range, overlaps
from texeltwin.fuzz.stopwatch import Work, timed
from texeltwin.fuzz.verdicts.finding import Finding, FoundError, Kind
from texeltwin.reference.dtypes import Array
from texeltwin.reference.errors import (
    CrashError,
    DataError,
    DeviceLostError,
    HangError,
    LinkError,
    ShaderError,
    UnsupportedError,
    ValidationError,
)
from texeltwin.reference.graph import Graph
from texeltwin.reference.layout import Layout
from texeltwin.reference.protocol import (
    Arguments,
    Command,
    Observable,
    Observation,
    Options,
    Program,
)
from texeltwin.reference.strides import arranged, arrangement

# A run on an input of this many elements may take long on a CPU, or very long.
_HUGE, _VAST = 2**20, 16_000_000
Build = Callable[[Graph, Options], Program]


class RefusedError(FoundError):
    """The backend called the data invalid, which is a finding unless the reference does too."""


@contextlib.contextmanager
def _calling(work: Work) -> Iterator[None]:
    """Time a call into the backend, and turn what it raises into a finding."""
    try:
        with timed(work):
            yield
    except (UnsupportedError, ShaderError, LinkError, FoundError):
        raise
    except CrashError as error:
        raise FoundError(Finding(Kind.CRASHED, str(error))) from None
    except HangError as error:
        raise FoundError(Finding(Kind.HUNG, str(error))) from None
    except DeviceLostError as error:
        raise FoundError(Finding(Kind.DEVICE_LOST, str(error))) from None
    except ValidationError as error:
        raise FoundError(Finding(Kind.VALIDATION, str(error))) from None
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{type(error).__name__} in {frame.name}, line {frame.lineno}: {error}"
        kind = RefusedError if isinstance(error, DataError) else FoundError
        raise kind(Finding(Kind.RAISED, message)) from None


def same_bits(a: Array, b: Array) -> bool:
    bits = f"u{a.itemsize}"
    return a.dtype == b.dtype and np.array_equal(a.view(bits), b.view(bits))


def _copied(graph: Graph) -> Graph:
    copy = replace(
        graph,
        nodes=tuple(replace(node, attrs=dict(node.attrs)) for node in graph.nodes),
        constants={name: x.copy("K") for name, x in graph.constants.items()},
        states=tuple(replace(state, start=state.start.copy()) for state in graph.states),
        placements=dict(graph.placements),
    ).with_file(graph.file)
    vars(copy)["bounds"] = dict(graph.bounds)  # So that it is not validated again.
    return copy


def _ranges(labelled: Iterable[tuple[object, Array]]) -> list[Range[object]]:
    return [(*np.lib.array_utils.byte_bounds(x), label) for label, x in labelled if x.size]


def _aliasing(message: str) -> FoundError:
    return FoundError(Finding(Kind.ALIASING, message))


class ProgramUnderTest:
    def __init__(self, build: Build, graph: Graph, options: Options) -> None:
        self._graph, copy = graph, _copied(graph)
        self._lent = copy.arrays
        with _calling(Work.SLOW):
            self._program = program = build(copy, options)
            self._observable = program if isinstance(program, Observable) else None
            self.repeatable = bool(self._observable and self._observable.repeatable)
            self.layouts: Mapping[str, Layout] = dict(getattr(program, "layouts", {}))
            # Faults of the device that the program works around.
            self.device_faults: Sequence[str] = list(getattr(program, "device_faults", ()))
            # Builds a part of the graph. A program may offer to do that with its own kernels.
            self.build_piece: Build = getattr(program, "compile_piece", build)
        self.is_observable = self._observable is not None
        self._shapes = set[object]()
        # Each output of the last run, and a copy of what it must still hold.
        self._last: list[tuple[Array, Array]] = []

    def _work(self, arguments: Arguments) -> Work:
        shapes = tuple([x if isinstance(x, int) else x.shape for x in arguments])
        is_new = shapes not in self._shapes
        self._shapes.add(shapes)
        if (size := max(map(np.size, arguments), default=0)) >= _VAST:
            return Work.VAST
        return Work.SLOW if is_new or size >= _HUGE else Work.RUNNING

    def _lend(self, arguments: Arguments) -> list[Array | int]:
        return [x if isinstance(x, int) else arranged(x, arrangement(x)) for x in arguments]

    def run(self, arguments: Arguments, may_alias: bool = False) -> list[Array]:
        """Run, and copy the outputs. `may_alias` excuses those that only the judge asked for."""
        lent = self._lend(arguments)
        with _calling(self._work(arguments)):
            given = list(self._program.run(list(lent)))
        for i, x in enumerate(given):
            if not isinstance(x, np.ndarray | np.generic):
                message = f"output {i} is a {type(x).__name__}, and not a NumPy array"
                raise FoundError(Finding(Kind.WRONG_SHAPE, message))
            if x.dtype.kind not in "biuf":  # The checks below read its bits as integers.
                raise FoundError(Finding(Kind.WRONG_SHAPE, f"output {i} has dtype {x.dtype}"))
        outputs = [np.array(x) for x in given]
        inputs = {x.name: a for x, a in zip(self._graph.inputs, lent) if not isinstance(a, int)}
        for name, original in zip((x.name for x in self._graph.inputs), arguments):
            if name in inputs and not same_bits(inputs[name], np.asarray(original)):
                raise _aliasing(f"it overwrote the caller's input {name}")
        if not may_alias:
            self._check_owned([x for x in given if isinstance(x, np.ndarray)], inputs)
        return outputs

    def _check_owned(self, given: Sequence[Array], inputs: Mapping[str, Array]) -> None:
        ranges = _ranges(enumerate(given))
        for i, name in overlaps(ranges, _ranges((*inputs.items(), *self._lent.items()))):
            raise _aliasing(f"output {i} is a view of the caller's array {name}")
        changed = (i for i, (old, held) in enumerate(self._last) if not same_bits(old, held))
        shared = overlaps(_ranges((i, old) for i, (old, _) in enumerate(self._last)), ranges)
        for i in (*changed, *(i for i, _ in shared)):
            raise _aliasing(f"it reused the memory of output {i} of the run before")
        # All these are the caller's now. If the backend has kept one, its next run goes wrong.
        for x in (*given, *inputs.values()):
            if x.flags.writeable:
                x.view(f"i{x.itemsize}")[...] = -1
        self._last = [(x, x.copy()) for x in given]

    def reset(self) -> None:
        with _calling(Work.RUNNING):
            self._program.reset()

    def _each(
        self, start: Callable[[], Iterator[Observation]], work: Work
    ) -> Iterator[Observation]:
        with _calling(work):
            observations = start()
        while True:
            with _calling(work):
                seen = next(observations, None)
            if seen is None:
                return
            yield seen

    def prepacked(self) -> Iterator[Observation]:
        assert self._observable
        return self._each(self._observable.prepacked, Work.RUNNING)

    def observe(self, arguments: Arguments) -> Iterator[Observation]:
        observable, lent = self._observable, self._lend(arguments)
        assert observable
        return self._each(lambda: observable.observe(lent), self._work(arguments))

    def copied(self, layout: Layout, texels: Array) -> Array:
        """The texels after a plain image copy on the device, if the program can make one."""
        with _calling(Work.SLOW):
            copy = getattr(self._program, "copied", None)
            return np.asarray(copy(layout, texels.copy())) if copy else texels

    def commands(self) -> Sequence[Command | None]:
        assert self._observable
        with _calling(Work.RUNNING):
            return self._observable.commands()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with _calling(Work.RUNNING):
            self._program.close()
        for name, original in () if kind else self._graph.arrays.items():
            if not same_bits(self._lent[name], original):
                raise _aliasing(f"it overwrote the graph's array {name}")

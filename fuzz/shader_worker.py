"""Dispatches a user's shader in a child process, and shows the result to the judge.

Only the dispatch crosses over: the user's functions could not be pickled.
"""

import functools
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, Self

from texeltwin.accelerated.launch import Launch, Launcher
from texeltwin.formats.case import Case
from texeltwin.fuzz.findings import Finding, Tally, Verdict
from texeltwin.fuzz.judge import judge
from texeltwin.fuzz.worker import Worker, serve
from texeltwin.reference.dtypes import Array, narrow
from texeltwin.reference.errors import DeviceLostError, ValidationError
from texeltwin.reference.graph import Graph
from texeltwin.reference.protocol import Arguments, Observation, Options


class _Recorded:
    """A dispatch that has already run, as a backend and its observable program."""

    description, repeatable = "a recorded dispatch", True

    def __init__(self, seen: Observation, dtype: str) -> None:
        self._seen, self._dtype = seen, dtype

    def compile(self, graph: Graph, options: Options) -> Self:
        return self

    def run(self, arguments: Arguments) -> list[Array]:
        return [narrow(self._seen.layout.unpack(self._seen.memory), self._dtype)]

    def observe(self, arguments: Arguments) -> Iterator[Observation]:
        yield self._seen

    def prepacked(self) -> Iterator[Observation]:
        return iter(())

    def commands(self) -> tuple[()]:
        return ()

    def reset(self) -> None:
        pass

    def close(self) -> None:
        pass


class ShaderWorker(Worker):
    def judge_launch(self, case: Case, launch: Launch) -> Verdict:
        self._ask(launch)
        answer = self._receive(self._timeout)
        if isinstance(answer, Finding):
            return Verdict(Tally(1, 1), answer)
        (memory, stray), output, name = answer, launch.operands[0], case.graph.outputs[0]
        seen = Observation(name, output.layout, memory, (launch.shader,), (name,), None, stray)
        return judge(case, _Recorded(seen, output.dtype))


_launcher = functools.cache(Launcher)


def _run(launch: Launch, backend: Any, _: Connection) -> object:
    try:
        return _launcher(backend.device).run(launch)
    except DeviceLostError as error:
        return Finding("device lost", str(error))
    except ValidationError as error:
        return Finding("validation", str(error))


if __name__ == "__main__":
    serve(_run)

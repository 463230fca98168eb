"""Tells a remote backend which runs the judge is about to ask for, so that it can batch them.

They are found by judging the reference in its place. A run that this misses is made by itself.
"""

import copy
from collections.abc import Sequence
from typing import Any

from texeltwin.backends.reference import ReferenceBackend, ReferenceProgram
from texeltwin.formats.case import Case
from texeltwin.fuzz.judge import judge
from texeltwin.reference.dtypes import Array
from texeltwin.reference.graph import Graph
from texeltwin.reference.protocol import Arguments, Options


class _RecordedProgram(ReferenceProgram):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.steps: list[Arguments | None] = []

    def run(self, arguments: Arguments) -> list[Array]:
        self.steps.append(copy.deepcopy(arguments))  # The judge overwrites what it has lent.
        return super().run(arguments)

    def reset(self) -> None:
        self.steps.append(None)
        super().reset()


class _Recorder(ReferenceBackend):
    def __init__(self, backend: Any) -> None:
        self.arithmetic, self.runs_files = backend.arithmetic, backend.runs_files
        self.builds: list[tuple[Graph, Sequence[Arguments | None]]] = []

    def compile(self, graph: Graph, options: Options) -> ReferenceProgram:
        program = _RecordedProgram(graph)
        self.builds.append((graph, program.steps))
        return program


def prefetch(cases: Sequence[Case], backend: Any) -> None:
    recorder = _Recorder(backend)
    for case in cases:
        judge(case, recorder)
    backend.prefetch(recorder.builds)

"""Copies of a program file that keep its own calls, with their fusions, layouts and partitions.

One kind of copy also outputs intermediates. The other holds only a run of the file's calls.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from texeltwin.formats.executorch.edit.calls import Calls
from texeltwin.formats.executorch.edit.plan import PlanCalls
from texeltwin.formats.executorch.program import read_program
from texeltwin.reference.errors import Error
from texeltwin.reference.graph import Graph
from texeltwin.reference.program_file import PROGRAM_SCOPE, Held, ProgramFile, Site


class Span(NamedTuple):
    """The calls from `first` to `last` of one scope: the program's instructions, or a blob's."""

    scope: int
    first: int
    last: int


class Cut(NamedTuple):
    """A new program's graph, and what each of its inputs is in the graph that it was cut from."""

    graph: Graph
    feeds: list[Held]


def with_outputs(file: ProgramFile, names: Sequence[str]) -> bytes:
    """The program with these of its `intermediates` as further outputs, in memory of their own."""
    return PlanCalls(file).with_outputs([file.intermediates[name] for name in names])


def contents_of(file: ProgramFile) -> Counter[str]:
    """The number of calls of each delegate, such as "vulkan", and of CPU kernels ("kernel")."""
    return Counter(re.findall("^[a-z]+", "\n".join(PlanCalls(file).labels), re.MULTILINE))


class Cutter:
    def __init__(self, graph: Graph) -> None:
        assert graph.file
        self._graph, self._file, self._plan = graph, graph.file, PlanCalls(graph.file)
        self._tensors = {node.output for node in graph.tensor_nodes}
        self._tensors |= {x.name for x in graph.inputs if not isinstance(graph.bounds[x.name], int)}

    def calls(self, scope: int) -> Calls | None:
        """The calls of a scope, or None if that instruction is not a delegate that can be cut."""
        return self._plan if scope == PROGRAM_SCOPE else self._plan.blobs.get(scope)

    def _is_tensor(self, site: Site) -> bool:
        """Whether the site holds a tensor that depends on the inputs."""
        return site in self._file.held and self._file.held[site].name in self._tensors

    def computing(self, scope: int) -> list[int]:
        """The numbers of the scope's calls whose results depend on the inputs."""
        calls = self.calls(scope)
        writes = enumerate(calls.writes if calls else ())
        return [i for i, own in writes if any(self._is_tensor(Site(scope, x)) for x in own)]

    def call_of(self, origin: str) -> Span | None:
        """The call that the nodes of this origin came from."""
        for scope, calls in [*self._plan.blobs.items(), (PROGRAM_SCOPE, self._plan)]:
            if origin in calls.labels:
                return Span(scope, *[calls.labels.index(origin)] * 2)
        return None

    def _kept(self, calls: Calls, span: Span) -> tuple[list[int], list[int]]:
        """The span's calls with those that make their weights and sizes, and the values to feed."""
        makers = {x: i for i, own in enumerate(calls.writes[: span.last]) for x in own}
        kept, fed = set(range(span.first, span.last + 1)), dict[int, None]()
        for number in range(span.last, -1, -1):
            for x in calls.reads[number] if number in kept else ():
                if makers.get(x) in kept:
                    continue
                if self._is_tensor(Site(span.scope, x)) or (x in calls.inputs and x not in makers):
                    fed[x] = None
                elif x in makers:
                    kept.add(makers[x])
        return sorted(kept), sorted(fed)

    def cut(self, span: Span) -> Cut | None:
        """A program of these calls alone, or None if they cannot stand alone."""
        calls = self.calls(span.scope)
        assert calls
        kept, fed = self._kept(calls, span)
        read = {x for number in kept for x in calls.reads[number]}
        written = (x for own in calls.writes[span.first : span.last + 1] for x in own)
        outputs = [x for x in written if x not in read and self._is_tensor(Site(span.scope, x))]
        if not outputs or any(Site(span.scope, x) not in self._file.held for x in fed):
            return None
        # The file's memory plan holds only for the values that are made within the span.
        early = [x for number in kept if number < span.first for x in calls.writes[number]]
        try:
            data = self._plan.program_of(span.scope, kept, fed, outputs, [*fed, *early])
            graph = read_program(data)
        except Error:
            return None
        assert graph.file
        labels = dict(
            zip(PlanCalls(graph.file).call_labels(), self._plan.call_labels(span.scope, kept))
        )
        nodes = tuple(replace(x, origin=labels.get(x.origin, x.origin)) for x in graph.nodes)
        feeds = [self._file.held[Site(span.scope, x)] for x in fed]
        return Cut(replace(graph, nodes=nodes).with_file(graph.file), feeds)

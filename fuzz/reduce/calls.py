"""Narrows a failure of a program file down to the shortest run of that file's own calls."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from texeltwin.formats.case import Case
from texeltwin.formats.executorch.edit import Cut, Cutter, Span
from texeltwin.fuzz.verdicts.finding import Finding
from texeltwin.fuzz.verdicts.verdict import Failure, Judge
from texeltwin.reference.dtypes import Array
from texeltwin.reference.errors import Error
from texeltwin.reference.graph import Graph
from texeltwin.reference.inputs import Input
from texeltwin.reference.interpreter import run
from texeltwin.reference.program_file import PROGRAM_SCOPE
from texeltwin.reference.protocol import Arguments
from texeltwin.reference.rewrite import pruned


def is_refusal(finding: Finding) -> bool:
    """Whether the runtime gave no result at all."""
    return finding.is_fatal or finding.is_named_by_message


def unopened(graph: Graph) -> Graph:
    """The graph with a file that the judge runs only as it is."""
    return graph.with_file(graph.file and replace(graph.file, held={}, intermediates={}))


def _fed(graph: Graph, steps: Sequence[Arguments], cut: Cut) -> list[Arguments]:
    """The cut's arguments in each run, from the reference's values in the whole graph."""
    names = tuple(x.name for x in cut.feeds if not isinstance(graph.bounds[x.name], int))
    part, state, fed = pruned(replace(graph, outputs=names)), dict[str, Array](), list[Arguments]()
    for arguments in steps:
        outputs, state = run(part, arguments, state)
        values, own = graph.infer(arguments) | dict(zip(names, outputs)), []
        for (name, order), x in zip(cut.feeds, cut.graph.inputs):
            assert isinstance(x, Input)
            array = np.array(
                np.transpose(values[name], order) if order else values[name], x.dtype, order="C"
            )
            own.append(array.reshape(x.shape) if array.ndim != len(x.shape) else array)
        fed.append(own)
    return fed


class _Search:
    def __init__(self, failure: Failure, judge: Judge) -> None:
        self._whole, self._judge, self.cutter = failure, judge, Cutter(failure.case.graph)
        self._steps = [step for step in failure.case.steps if step is not None]
        # The shortest span yet seen to fail.
        self.found: tuple[Span, Failure] | None = None

    def fails(self, span: Span) -> bool:
        (case, finding, _), cut = self._whole, self.cutter.cut(span)
        try:
            steps = cut and _fed(case.graph, self._steps, cut)
            if not (cut and steps and all(cut.graph.infer(x) for x in steps)):
                return False
        except Error:
            return False
        graph = unopened(cut.graph) if is_refusal(finding) else cut.graph
        part = Case(graph, case.options, tuple(steps))
        failure = self._judge(part).failure(part)
        if not failure or is_refusal(failure.finding) != is_refusal(finding):
            return False
        self.found = span, failure
        return True

    def within(self, scope: int, last: int | None = None) -> bool:
        """Find the earliest call of the scope that ends a failing run, then its latest start."""
        calls = self.cutter.computing(scope)
        if last is None:
            at = bisect.bisect_left(calls, True, key=lambda x: self.fails(Span(scope, 0, x)))
            if at == len(calls):
                return False
            last = calls[at]
        if self.fails(Span(scope, last, last)):
            return True
        starts = [x for x in calls if x < last]
        key = lambda first: not self.fails(Span(scope, first, last))  # noqa: E731
        return bisect.bisect_left(starts, True, key=key) > 0


def narrow(failure: Failure, judge: Judge) -> Failure:
    """The failure of the fewest calls that show it, each with its own fusions and layouts."""
    graph, finding = failure.case.graph, failure.finding
    if not (graph.file and graph.file.held):
        return failure
    search = _Search(failure, judge)
    # A finding has `covers` if every call before that one was seen to be right.
    first_wrong = search.cutter.call_of(finding.origin) if finding.covers else None
    if not (first_wrong and search.within(first_wrong.scope, first_wrong.last)):
        instructions = search.cutter.computing(PROGRAM_SCOPE)
        if len(instructions) == 1 or search.within(PROGRAM_SCOPE):
            _, first, last = search.found[0] if search.found else (0, *instructions * 2)
            if first == last:
                search.within(last)
    if not search.found:
        remark = (
            "Only the whole file shows it, and no run of its calls does: suspect its memory plan"
        )
        return failure.with_finding(remark=remark)
    (scope, first, last), (case, found, _) = search.found
    calls = search.cutter.calls(scope)
    assert calls
    remark = "That call fails by itself, cut out of the file with its own fusions and layouts"
    if first < last:
        remark = (
            f"It takes the file's calls from {calls.labels[first]} to {calls.labels[last]}: "
            "suspect a fusion, padding, or memory that they share"
        )
    origin = found.origin or calls.labels[last]
    nodes = [x for x in graph.tensor_nodes if x.origin == origin] or case.graph.tensor_nodes[-1:]
    head = next((x for x in nodes if not x.definition.moves), nodes[-1] if nodes else None)
    remark = "\n  ".join(filter(None, [found.remark, remark]))
    found = replace(found, op=head.op if head else found.op, origin=origin, remark=remark)
    return Failure(case, found)

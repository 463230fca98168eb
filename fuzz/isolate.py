"""Finds the guilty node of a black box, which shows only that some output is wrong."""

from collections.abc import Callable
from dataclasses import replace

from texeltwin.formats.case import Case
from texeltwin.fuzz.findings import Verdict
from texeltwin.fuzz.reduce import Smallest, candidates, size

Judge = Callable[[Case], Verdict]


def _named(case: Case, verdict: Verdict) -> Verdict:
    """Even a crash has an op, if the graph has only one."""
    if verdict.finding and not verdict.finding.op and len(case.graph.nodes) == 1:
        return replace(verdict, finding=replace(verdict.finding, op=case.graph.nodes[0].op))
    return verdict


def isolated(case: Case, verdict: Verdict, judge: Judge) -> tuple[Case, Verdict]:
    """The first node that fails alone, or else what the wrong output needs, or else the case.

    Unlike shrinking, this lets the cause change: the output's op is seldom the one at fault.
    """
    if verdict.finding and len(case.graph.nodes) > 1:
        for smaller in candidates(case, verdict):
            if size(smaller) < size(case) and (again := judge(smaller)).finding:
                return smaller, _named(smaller, again)
    return case, _named(case, verdict)


class SmallestIsolated(Smallest):
    """Two cases have one cause if their guilty nodes do."""

    def __init__(self, case: Case, verdict: Verdict, judge: Judge) -> None:
        super().__init__(case, verdict, lambda x: _named(x, judge(x)))

    def still_fails(self, case: Case) -> bool:
        guilty, verdict = isolated(case, self._judge(case), self._judge)
        return bool(verdict.finding) and super().still_fails(guilty)

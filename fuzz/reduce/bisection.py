"""Finds the shortest run of a deep black box's nodes that goes wrong, by bisection."""

import bisect
from collections.abc import Callable
from dataclasses import replace

from texeltwin.formats.case import Case
from texeltwin.fuzz.reduce.candidates import only, without_first
from texeltwin.fuzz.verdicts.verdict import Verdict
from texeltwin.reference.errors import DataError
from texeltwin.reference.ops import OPS

Judge = Callable[[Case], Verdict]


def _named(case: Case, verdict: Verdict) -> Verdict:
    nodes = [node for node in case.graph.nodes if node.op in OPS]
    assert verdict.finding
    if len(nodes) < 2:
        return verdict
    run = f"It takes {len(nodes)} nodes to go wrong, from {nodes[0].label} to {nodes[-1].label}"
    finding = replace(verdict.finding, covers=tuple(x.output for x in nodes), remark=run)
    return replace(verdict, finding=finding)


def narrowed(case: Case, verdict: Verdict, judge: Judge) -> tuple[Case, Verdict]:
    """Find the earliest node whose result fails, then the latest start from which it does."""
    assert verdict.finding
    best, steps = (case, verdict), case.steps[: verdict.finding.step + 1]

    def fails(candidate: Case) -> bool:
        nonlocal best
        again = judge(candidate)
        if again.finding:
            best = again.added_case or candidate, again
        return bool(again.finding)

    def passes_without(count: int) -> bool:
        try:
            return not fails(without_first(prefix, count))
        except DataError:
            return True

    names = [node.output for node in case.graph.nodes if node.op in OPS]
    if verdict.finding.value in names:
        names = names[: names.index(verdict.finding.value) + 1]
    bisect.bisect_left(names, True, key=lambda name: fails(only(case, name, steps)))
    prefix = best[0]
    if not prefix.graph.states and len(prefix.graph.outputs) == 1:
        count = sum(node.op in OPS for node in prefix.graph.nodes)
        bisect.bisect_left(range(1, count), True, key=passes_without)
    return best[0], _named(*best)

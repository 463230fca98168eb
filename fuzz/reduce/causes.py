"""Finds the guilty node of a black box, and what its fault needs in order to show."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import texeltwin.fuzz.generate.ops  # noqa: F401  Fills the registry.
from texeltwin.formats.case import Case
from texeltwin.formats.executorch.blob import is_dynamic
from texeltwin.fuzz.generate.draft import FAMILIES, MAX_NODES
from texeltwin.fuzz.reduce.bisection import Judge, narrowed
from texeltwin.fuzz.reduce.candidates import candidates, cut_tensors, fewer_nodes, size
from texeltwin.fuzz.reduce.traits import Remedy, data_traits, graph_traits
from texeltwin.fuzz.verdicts.finding import Finding, Kind
from texeltwin.fuzz.verdicts.verdict import Verdict
from texeltwin.reference.dtypes import FLOATS
from texeltwin.reference.errors import Error
from texeltwin.reference.op import Meta
from texeltwin.reference.ops import OPS

Traits = Callable[[Case], dict[str, Remedy]]
# A failure has a known cause if its own signature holds all of that cause's.
Signature = frozenset[str]
_LARGEST_HALF = 65504


def _named(case: Case, verdict: Verdict) -> Verdict:
    """With the case's traits. A crash has no op of its own, and so gets the last node's."""
    finding, graph = verdict.finding, case.graph
    nodes = [node for node in graph.nodes if node.op in OPS]
    # These come from how a runtime handles its tensors, whichever op it runs.
    if (
        not finding
        or not nodes
        or finding.shader
        or finding.kind in (Kind.ALIASING, Kind.PLACEMENT_IGNORED, Kind.DEVICE_FAULT)
    ):
        return verdict
    op, last = finding.op or nodes[-1].op, nodes[-1]
    if finding.is_named_by_message:
        traits = []
    elif abs(finding.got or 0) == _LARGEST_HALF < abs(finding.expected or 0):
        # That comes from how results are stored, whichever op made them.
        op, traits = "", [f"a {graph.bounds[finding.value].dtype} result that stops at 65504"]
    else:
        computes_exactly = not OPS[last.op].moves and last.working_dtype(graph.bounds) not in FLOATS
        traits = [
            *["integers"] * computes_exactly,
            *sorted({f"an earlier {FAMILIES[node.op]}" for node in nodes[:-1]}),
            *["a second run"] * (finding.step > 0 and not (graph.states or is_dynamic(graph))),
            *["resizing"] * is_dynamic(graph),
            *graph_traits(case),
            *data_traits(case),
        ]
    return replace(verdict, finding=replace(finding, op=op, traits=tuple(traits)))


def _has_empty(case: Case) -> bool:
    """Raises Error if the case is not valid."""
    runs = [case.graph.infer(step) for step in case.steps if step is not None]
    values = (x for metas in (case.graph.bounds, *runs) for x in metas.values())
    return any(isinstance(x, Meta) and 0 in x.shape for x in values)


def isolated(case: Case, verdict: Verdict, judge: Judge) -> tuple[Case, Verdict]:
    """The first node that fails alone, or else the shortest run of nodes that fails.

    Unlike shrinking, this lets the cause change: the output's op is seldom the one at fault.
    """
    case = verdict.added_case or case
    if verdict.finding and (verdict.finding.covers or 1 < len(case.graph.nodes) <= MAX_NODES):
        for smaller in candidates(case, verdict):
            if size(smaller) < size(case) and (again := judge(smaller)).finding:
                case, verdict = again.added_case or smaller, again
                break
    if verdict.finding and len(case.graph.nodes) > 1 and not verdict.finding.shader:
        case, verdict = narrowed(case, verdict, judge)
    return case, _named(case, verdict)


class Suspect:
    """A failing case, which is made plainer and smaller for as long as it fails in the same way."""

    def __init__(self, case: Case, verdict: Verdict, judge: Judge) -> None:
        self.case, self.verdict = isolated(case, verdict, judge)
        self._judge = judge

    @property
    def finding(self) -> Finding:
        assert self.verdict.finding
        return self.verdict.finding

    def signature(self, *untried: Traits) -> Signature:
        """Nearly every case has some traits by chance, so they count only once they are tried."""
        finding = self.finding
        if finding.is_named_by_message:
            return frozenset([finding.symptom, FAMILIES[finding.op] if finding.op in OPS else ""])
        floats = ["floats"] * ("integers" not in finding.traits)
        parts = frozenset([finding.kind, finding.op, *floats, *finding.traits])
        return parts.difference(*(traits(self.case) for traits in untried))

    def _takes(self, case: Case) -> bool:
        """Whether it fails in the same way. If so, it is now the case."""
        try:
            if _has_empty(case) > _has_empty(self.case):  # Which the backend may not support.
                return False
        except Error:
            return False
        verdict = self._judge(case)
        # A probe of the case may be no simpler than what it was made from, and would never end.
        if verdict.added_case and size(verdict.added_case) >= size(self.case):
            return False
        case = verdict.added_case or case
        verdict = _named(case, verdict)
        if fails := bool(verdict.finding and verdict.finding.symptom == self.finding.symptom):
            self.case, self.verdict = case, verdict
        return fails

    def repeats(self) -> bool:
        return self._takes(self.case)

    def _remedy(self, traits: Traits, known: Collection[Signature] = ()) -> None:
        """Those of the op's known causes go first, so that a second fault is left to show."""
        seen = {trait for x in known if self.finding.op in x for trait in x}
        for _, remedy in sorted(traits(self.case).items(), key=lambda x: x[0] not in seen):
            with contextlib.suppress(Error):
                self._takes(remedy(self.case))

    def signatures(self, known: Collection[Signature]) -> Iterator[Signature]:
        """Take away all that the failure does not need, stopping at each chance to recognize it."""
        while any(map(self._takes, fewer_nodes(self.case, self.finding.step))):
            pass
        yield self.signature(data_traits, graph_traits)
        self._remedy(data_traits, known)
        yield self.signature(graph_traits)
        self._remedy(graph_traits, known)
        yield self.signature()

    def shrink(self, seconds: float) -> None:
        """Cut its tensors down. A small case may do without traits that a large one needed."""
        if cut_tensors(self.case, self._takes, time.monotonic() + seconds):
            self._remedy(data_traits)
            self._remedy(graph_traits)

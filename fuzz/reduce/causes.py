"""Names the cause of a black box's failure: the guilty node, and the traits that it needs."""

import time
from collections.abc import Collection, Iterator

import texeltwin.fuzz.generate.ops  # noqa: F401  Fills the registry.
from texeltwin.formats.case import Case
from texeltwin.formats.executorch.blob import is_dynamic
from texeltwin.fuzz.generate.draft import FAMILIES, MAX_NODES
from texeltwin.fuzz.reduce import passes
from texeltwin.fuzz.reduce.edits import all_metas
from texeltwin.fuzz.reduce.reducer import Predicate, Reducer, any_failure, size
from texeltwin.fuzz.reduce.traits import Traits, data_traits, graph_traits
from texeltwin.fuzz.verdicts.finding import Kind
from texeltwin.fuzz.verdicts.verdict import Failure, Judge
from texeltwin.reference.dtypes import FLOATS
from texeltwin.reference.errors import Error
from texeltwin.reference.op import Meta

# The parts of a cause. A failure has a known cause if its signature holds all of that cause's.
Signature = frozenset[str]
_LARGEST_HALF = 65504
# These come from how a runtime handles its tensors, whichever op it runs.
_OF_NO_OP = (Kind.ALIASING, Kind.PLACEMENT_IGNORED, Kind.DEVICE_FAULT)


def _with_traits(failure: Failure) -> Failure:
    """Put the case's traits in the finding. A crash names no op, and gets the last node's."""
    case, finding, graph = failure.case, failure.finding, failure.case.graph
    nodes = graph.tensor_nodes
    if not nodes or finding.shader or finding.kind in _OF_NO_OP:
        return failure
    op, last = finding.op or nodes[-1].op, nodes[-1]
    if finding.is_named_by_message:
        return failure.with_finding(op=op, traits=())
    if abs(finding.got or 0) == _LARGEST_HALF < abs(finding.expected or 0):
        # That comes from how results are stored, whichever op made them.
        trait = f"a {graph.bounds[finding.value].dtype} result that stops at 65504"
        return failure.with_finding(op="", traits=(trait,))
    has = {
        "integers": not last.definition.moves and last.working_dtype(graph.bounds) not in FLOATS,
        **dict.fromkeys(sorted(f"an earlier {FAMILIES[x.op]}" for x in nodes[:-1]), True),
        "a second run": finding.step > 0 and not (graph.states or is_dynamic(graph)),
        "resizing": is_dynamic(graph),
    }
    traits = (*filter(has.get, has), *graph_traits(case), *data_traits(case))
    return failure.with_finding(op=op, traits=traits)


def isolate(failure: Failure, judge: Judge) -> Failure:
    """The first node that fails alone, or else the shortest run of nodes that fails.

    This lets the cause change, since the op of the wrong output is seldom the one at fault.
    """
    reducer = Reducer(failure, any_failure(judge))
    if failure.finding.covers or 1 < len(failure.case.graph.nodes) <= MAX_NODES:
        passes.cut_to_blamed(reducer)
    if len(reducer.failure.case.graph.nodes) > 1 and not reducer.failure.finding.shader:
        passes.bisect_nodes(reducer)
    return _with_traits(reducer.failure)


def _has_empty(case: Case) -> bool:
    values = (x for metas in all_metas(case) for x in metas.values())
    return any(isinstance(x, Meta) and 0 in x.shape for x in values)


def same_symptom(judge: Judge) -> Predicate:
    """Accepts a valid case that fails in the same way, whatever its traits."""

    def predicate(case: Case, old: Failure) -> Failure | None:
        try:
            if _has_empty(case) > _has_empty(old.case):  # The backend may not support that.
                return None
        except Error:
            return None
        new = judge(case).failure(case)
        # A probe of the case may be no simpler than what it was made from, and would never end.
        if not new or (new.case is not case and size(new.case) >= size(old.case)):
            return None
        new = _with_traits(new)
        return new if new.finding.symptom == old.finding.symptom else None

    return predicate


def signature(failure: Failure, *untried: Traits) -> Signature:
    """Nearly every case has some traits by chance, so those not yet tried are left out."""
    finding = failure.finding
    if finding.is_named_by_message:
        return frozenset([finding.symptom, FAMILIES.get(finding.op, "")])
    numbers = "integers" if "integers" in finding.traits else "floats"
    parts = frozenset([finding.kind, finding.op, numbers, *finding.traits])
    return parts.difference(*(traits(failure.case) for traits in untried))


def signatures(reducer: Reducer, known: Collection[Signature]) -> Iterator[Signature]:
    """Take away all that the failure does not need, stopping at each chance to recognize it."""
    passes.drop_nodes(reducer)
    untried = [data_traits, graph_traits]
    while untried:
        yield signature(reducer.failure, *untried)
        # The traits of the op's known causes go first, so that a second fault is left to show.
        first = {trait for x in known if reducer.failure.finding.op in x for trait in x}
        passes.remove_traits(reducer, untried.pop(0), first)
    yield signature(reducer.failure)


def shrink(reducer: Reducer, seconds: float) -> None:
    """Cut the tensors down. A small case may then do without traits that a large one needed."""
    if passes.shorten_dims(reducer, time.monotonic() + seconds):
        passes.remove_traits(reducer, data_traits)
        passes.remove_traits(reducer, graph_traits)

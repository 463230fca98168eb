"""Names the cause of a black box's failure: the guilty node, and the traits that it needs."""

import time

import texeltwin.fuzz.generate.ops  # noqa: F401  Fills the registry.
from texeltwin.formats.case import Case
from texeltwin.formats.executorch.blob import is_dynamic
from texeltwin.fuzz.generate.draft import FAMILIES, KERNEL_CLASSES, MAX_NODES
from texeltwin.fuzz.reduce import passes
from texeltwin.fuzz.reduce.calls import narrow
from texeltwin.fuzz.reduce.edits import all_metas
from texeltwin.fuzz.reduce.reducer import Predicate, Reducer, any_failure, keeps_error, size
from texeltwin.fuzz.reduce.traits import data_traits, graph_traits
from texeltwin.fuzz.verdicts.finding import Kind
from texeltwin.fuzz.verdicts.verdict import Failure, Judge
from texeltwin.reference.dtypes import FLOATS
from texeltwin.reference.errors import Error
from texeltwin.reference.graph import Graph, Node
from texeltwin.reference.op import Meta

# The start of the trait of a failure that needs another node before the guilty one.
EARLIER = "an earlier"
_LARGEST_HALF = 65504
# These come from how a runtime handles its tensors, whichever op it runs.
_OF_NO_OP = (Kind.ALIASING, Kind.PLACEMENT_IGNORED, Kind.DEVICE_FAULT)


def kernel_class(node: Node, graph: Graph) -> str:
    return KERNEL_CLASSES[node.op](node, graph) if node.op in KERNEL_CLASSES else ""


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
        **dict.fromkeys(sorted(f"{EARLIER} {FAMILIES[x.op]}" for x in nodes[:-1]), True),
        "a second run": finding.step > 0 and not (graph.states or is_dynamic(graph)),
        "resizing": is_dynamic(graph),
    }
    traits = (*filter(has.get, has), *graph_traits(case), *data_traits(case))
    kernel = next((kernel_class(x, graph) for x in reversed(nodes) if x.op == op), "")
    return failure.with_finding(op=op, traits=traits, kernel=kernel)


def isolate(failure: Failure, judge: Judge) -> Failure:
    """The first node that fails alone, or else the shortest run of nodes that fails.

    This lets the cause change, since the op of the wrong output is seldom the one at fault.
    """
    if failure.case.graph.file:
        return narrow(failure, judge)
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
    """Accepts a valid case that fails in the same way on the same kernel, whatever its traits."""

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
        found, was = new.finding, old.finding
        is_other_kernel = found.op == was.op and found.kernel != was.kernel
        is_alike = found.symptom == was.symptom and keeps_error(found, was)
        return new if is_alike and not is_other_kernel else None

    return predicate


def make_plain(reducer: Reducer) -> None:
    """Take away every node and every trait that the failure does not need."""
    passes.drop_nodes(reducer)
    passes.make_ordinary(reducer)
    passes.remove_traits(reducer, graph_traits)


def shrink(reducer: Reducer, seconds: float) -> None:
    """Cut the tensors down. A small case may then do without traits that a large one needed."""
    before = size(reducer.failure.case)
    passes.shorten_dims(reducer, time.monotonic() + seconds)
    if size(reducer.failure.case) < before:
        make_plain(reducer)

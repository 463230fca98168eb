from texeltwin.fuzz.generate.draft import VARIANT_OF, Draft, Value, classifies, generates
from texeltwin.fuzz.generate.ops.movement import HAS_DIMS, any_dim, some_dims
from texeltwin.reference.graph import Graph, Node

VARIANT_OF.update(amin="amax", argmin="argmax", mean="sum")


def offset_data(draft: Draft, centres: bool) -> str | None:
    """Often a kind of data whose mean dwarfs its spread, for an op that subtracts the mean."""
    return "far below zero" if centres and draft.chance(40) else None


@generates("sum", "mean", "amax", "amin", "var", weight=2, family="reduction")
def reduction(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype, least=op in ("amax", "amin"), kind=offset_data(draft, op == "var"))
    extra = {"correction": draft.pick((1, 0, 2))} if op == "var" else {}
    return draft.tuned(op, x, dims=some_dims(draft, x), keepdim=draft.chance(50), **extra)


@generates("argmax", "argmin", family="arg extreme")
def arg_extreme(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype, HAS_DIMS, least=1)
    return draft.tuned(op, x, dim=any_dim(draft, x), keepdim=draft.chance(50))


@generates("cumsum", weight=3, family="along one dim")
def along_one_dim(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype, HAS_DIMS)
    return draft.tuned(op, x, dim=any_dim(draft, x))


@classifies(
    "sum", "mean", "amax", "amin", "var", "argmax", "argmin", "cumsum", "softmax", "log_softmax"
)
def kernel_class(node: Node, graph: Graph) -> str:
    dims = node.attrs["dims"] if "dims" in node.attrs else [node.attrs["dim"]]
    if len(dims) > 1:
        return "several dims"
    return "" if {*dims} <= {len(graph.bounds[node.needs[0]].shape) - 1} else "not the last dim"

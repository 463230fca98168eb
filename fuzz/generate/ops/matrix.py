import math
from collections.abc import Callable, Sequence

from texeltwin.fuzz.generate.draft import MODERATE, Draft, Size, Value, classifies, generates
from texeltwin.fuzz.generate.ops.normalization import add_batch_norm
from texeltwin.fuzz.generate.ops.quantized import quantized_matrix
from texeltwin.reference.dtypes import FLOATS
from texeltwin.reference.graph import Graph, Node
from texeltwin.reference.layout import MAX_RANK
from texeltwin.reference.ops.elementwise import ACTIVATIONS, ARITIES

# Each activation that the Vulkan backend fuses. Clamp comes twice, since it has operands.
_ACTIVATIONS = (*ACTIVATIONS, "clamp")


def with_fusable_ops(draft: Draft, x: Value, normalizable: bool = False) -> Value:
    """Add nodes that backends often fuse into the product `x`, and give the last result."""

    def follow(op: str, percent: float, add: Callable[[], Value]) -> Value:
        if x.dtype not in FLOATS or not draft.allows(op, 1) or not draft.chance(percent):
            return x
        result = add()
        if draft.chance(85):  # Otherwise something may need the value between, and forbid fusing.
            draft.hidden.add(x.name)
            draft.placements.pop(result.name, None)
            if place := draft.placements.pop(x.name, None):
                draft.placements[result.name] = place
        return result

    def add_residual() -> Value:
        same = [v for v in draft.values[:-1] if v[1:] == x[1:] and v.name not in draft.hidden]
        other = (
            draft.pick(same)
            if same
            else draft.source(draft.broadcasting(x.dims), x.dtype, constant=20)
        )
        return draft.node("add", *draft.shuffled([x, other]))

    x = follow(
        "batch_norm", 30 if normalizable else 0, lambda: add_batch_norm(draft, x, constant=100)
    )
    x = follow("add", 25, add_residual)
    op = draft.pick(_ACTIVATIONS)
    return follow(
        op,
        45,
        lambda: draft.node(op, x, *sorted(draft.number(x.dtype) for _ in range(ARITIES[op] - 1))),
    )


def sliced_or_padded(draft: Draft, x: Value, dims: Sequence[int]) -> Value:
    """Now and then slice x or pad it unevenly, which backends like to fold into a product."""
    if not draft.chance(12):
        return draft.with_spoilt_padding(x)
    dim = draft.pick(dims) % x.rank
    if draft.chance(50) and x.least[dim] > 1 and draft.allows("slice"):
        return draft.view("slice", x, dim=dim, start=1, end=None, step=draft.pick((1, 1, 2)))
    if not draft.allows("constant_pad_nd"):
        return x
    before, after = (
        tuple(n * (i == dim) for i in range(x.rank)) for n in draft.shuffled((0, 1, 2))[:2]
    )
    return draft.node("constant_pad_nd", x, draft.pick((0, 0, 1)), before=before, after=after)


def weight(draft: Draft, dims: Sequence[Size], dtype: str, constant: float) -> Value:
    """A right-hand matrix, which may be stored transposed as a linear layer's is, or quantized."""
    if len(dims) != 2 or not draft.allows("permute", 3) or not draft.chance(30):
        return draft.shaped(dims, dtype, MODERATE, constant)
    depth, columns = dims
    can_quantize = dtype in FLOATS and len(set(depth)) == 1 and math.prod(depth) > 0
    if can_quantize and draft.allows("dequantize", 4) and draft.chance(40):
        stored = quantized_matrix(draft, columns, depth[0], dtype)
    else:
        stored = draft.source([columns, depth], dtype, MODERATE, constant=90)
    return draft.view("permute", stored, dims=(1, 0))


def suits_wide_loads(draft: Draft, dtype: str) -> bool:
    """Whether to draw sizes for kernels that load eight halves at once: chance seldom would."""
    return dtype == "float16" and draft.chance(15)


@generates("matmul", weight=14)
def matmul(draft: Draft, op: str, dtype: str) -> Value:
    if wide := suits_wide_loads(draft, dtype):
        dims = [draft.size(3), draft.size(20), draft.multiple_of_eight(72)][draft.integer(0, 1) :]
        x, columns = draft.in_buffer(draft.source(dims, dtype), 0), draft.multiple_of_eight(40)
    else:
        x = sliced_or_padded(draft, draft.tensor(dtype, range(2, MAX_RANK + 1)), (-1, -2))
        length = x.dims[-1][0]
        columns = draft.size(max(3000 * length // max(x.numel, 1), 2) if length < 40 else 24)
    *batch, rows, depth = x.dims
    other_batch = (
        draft.broadcasting(batch)
        if x.numel * columns[0] < 3000 * rows[0] and draft.chance(60)
        else []
    )
    if not batch and draft.chance(10):
        batch = other_batch = [draft.size(3)]
    other = weight(draft, [*other_batch, depth, columns], dtype, constant=50)
    if wide:
        draft.in_buffer(other, 0)
    bias = None
    if draft.chance(50):
        bias = draft.source(
            draft.broadcasting([*batch, rows, columns]) if draft.chance(40) else [columns],
            dtype,
            constant=70,
        )
        if dtype in FLOATS and draft.allows("mul") and draft.chance(15):
            bias = draft.node("mul", bias, draft.pick((0.5, -2.0, 0.3)))  # addmm's beta.
    alpha = draft.pick((1, 1, 1, 1, 0.5, -2.0, 0.3)) if dtype in FLOATS else 1
    return with_fusable_ops(draft, draft.tuned(op, x, other, bias, alpha=alpha))


@classifies("matmul")
def kernel_class(node: Node, graph: Graph) -> str:
    return "constant weight" if node.inputs[1] in graph.constants else ""

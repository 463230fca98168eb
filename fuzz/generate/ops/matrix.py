import math
from collections.abc import Callable, Sequence

from texeltwin.fuzz.generate.draft import MODERATE, Size, Sketch, Value, grows
from texeltwin.fuzz.generate.ops.normalization import add_batch_norm
from texeltwin.fuzz.generate.ops.quantized import quantized_matrix
from texeltwin.reference.dtypes import FLOATS
from texeltwin.reference.layout import MAX_RANK
from texeltwin.reference.ops.elementwise import ACTIVATIONS, ARITIES

# Each that our twin fuses, and clamp twice, since it has operands.
_ACTIVATIONS = (*ACTIVATIONS, "clamp")


def with_followers(sketch: Sketch, x: Value, normalizable: bool = False) -> Value:
    """Add the nodes that backends like to fuse into a product. Gives the last of them."""

    def follow(op: str, percent: float, add: Callable[[], Value]) -> Value:
        if x.dtype not in FLOATS or not sketch.allows(op, 1) or not sketch.chance(percent):
            return x
        result = add()
        if sketch.chance(85):  # Otherwise something may need the value between, and forbid fusing.
            sketch.hidden.add(x.name)
            sketch.placements.pop(result.name, None)
            if place := sketch.placements.pop(x.name, None):
                sketch.placements[result.name] = place
        return result

    def add_residual() -> Value:
        same = [v for v in sketch.values[:-1] if v[1:] == x[1:] and v.name not in sketch.hidden]
        other = (
            sketch.pick(same)
            if same
            else sketch.source(sketch.broadcasting(x.dims), x.dtype, constant=20)
        )
        return sketch.node("add", *sketch.shuffled([x, other]))

    x = follow("batch_norm", 30 * normalizable, lambda: add_batch_norm(sketch, x, constant=100))
    x = follow("add", 25, add_residual)
    op = sketch.pick(_ACTIVATIONS)
    return follow(
        op,
        45,
        lambda: sketch.node(op, x, *sorted(sketch.number(x.dtype) for _ in range(ARITIES[op] - 1))),
    )


def sliced_or_padded(sketch: Sketch, x: Value, dims: Sequence[int]) -> Value:
    """Now and then, a slice or uneven pad of x, which backends like to fold into a product."""
    if not sketch.chance(12):
        return x
    dim = sketch.pick(dims) % x.rank
    if sketch.chance(50) and x.least[dim] > 1 and sketch.allows("slice"):
        return sketch.view("slice", x, dim=dim, start=1, end=None, step=sketch.pick((1, 1, 2)))
    if not sketch.allows("constant_pad_nd"):
        return x
    before, after = (
        tuple(n * (i == dim) for i in range(x.rank)) for n in sketch.shuffled((0, 1, 2))[:2]
    )
    return sketch.node("constant_pad_nd", x, sketch.pick((0, 0, 1)), before=before, after=after)


def weight(sketch: Sketch, dims: Sequence[Size], dtype: str, constant: float) -> Value:
    """A right-hand matrix, which may be stored transposed as a linear layer's is, or quantized."""
    if len(dims) != 2 or not sketch.allows("permute", 3) or not sketch.chance(30):
        return sketch.shaped(dims, dtype, MODERATE, constant)
    depth, columns = dims
    can_quantize = dtype in FLOATS and len(set(depth)) == 1 and math.prod(depth) > 0
    if can_quantize and sketch.allows("dequantize", 4) and sketch.chance(40):
        stored = quantized_matrix(sketch, columns, depth[0], dtype)
    else:
        stored = sketch.source([columns, depth], dtype, MODERATE, constant=90)
    return sketch.view("permute", stored, dims=(1, 0))


def draws_wide(sketch: Sketch, dtype: str) -> bool:
    """Whether to suit kernels that load eight halves at once, which chance seldom would."""
    return dtype == "float16" and sketch.chance(15)


@grows("matmul", weight=14)
def matmul(sketch: Sketch, op: str, dtype: str) -> Value:
    if wide := draws_wide(sketch, dtype):
        dims = [sketch.size(3), sketch.size(20), sketch.eights(72)][sketch.integer(0, 1) :]
        x, columns = sketch.in_buffer(sketch.source(dims, dtype), 0), sketch.eights(40)
    else:
        x = sliced_or_padded(sketch, sketch.tensor(dtype, range(2, MAX_RANK + 1)), (-1, -2))
        length = x.dims[-1][0]
        columns = sketch.size(max(3000 * length // max(x.numel, 1), 2) if length < 40 else 24)
    *batch, rows, depth = x.dims
    other_batch = (
        sketch.broadcasting(batch)
        if x.numel * columns[0] < 3000 * rows[0] and sketch.chance(60)
        else []
    )
    if not batch and sketch.chance(10):
        batch = other_batch = [sketch.size(3)]
    other = weight(sketch, [*other_batch, depth, columns], dtype, constant=50)
    if wide:
        sketch.in_buffer(other, 0)
    bias = None
    if sketch.chance(50):
        bias = sketch.source(
            sketch.broadcasting([*batch, rows, columns]) if sketch.chance(40) else [columns],
            dtype,
            constant=70,
        )
        if dtype in FLOATS and sketch.allows("mul") and sketch.chance(15):
            bias = sketch.node("mul", bias, sketch.pick((0.5, -2.0, 0.3)))  # addmm's beta.
    alpha = sketch.pick((1, 1, 1, 1, 0.5, -2.0, 0.3)) if dtype in FLOATS else 1
    return with_followers(sketch, sketch.tuned(op, x, other, bias, alpha=alpha))

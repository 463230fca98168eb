from collections.abc import Callable

from texeltwin.accelerated.fusion import ACTIVATIONS
from texeltwin.fuzz.ops.normalization import add_batch_norm
from texeltwin.fuzz.sketch import MODERATE, Sketch, Value, grows
from texeltwin.reference.dtypes import FLOATS
from texeltwin.reference.ops.elementwise import ARITIES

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


def draws_wide(sketch: Sketch, dtype: str) -> bool:
    """Whether to suit kernels that load eight halves at once, which chance seldom would."""
    return dtype == "float16" and sketch.chance(15)


@grows("matmul", weight=14)
def matmul(sketch: Sketch, op: str, dtype: str) -> Value:
    if wide := draws_wide(sketch, dtype):
        dims = [sketch.size(3), sketch.size(20), sketch.eights(72)][sketch.integer(0, 1) :]
        x, columns = sketch.in_buffer(sketch.source(dims, dtype), 0), sketch.eights(40)
    else:
        x = sketch.tensor(dtype, range(2, 6))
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
    other = sketch.shaped([*other_batch, depth, columns], dtype, MODERATE, constant=50)
    if wide:
        sketch.in_buffer(other, 0)
    bias = None
    if sketch.chance(50):
        bias = sketch.source(
            sketch.broadcasting([*batch, rows, columns]) if sketch.chance(40) else [columns],
            dtype,
            constant=70,
        )
    alpha = sketch.pick((1, 1, 1, 1, 0.5, -2.0, 0.3)) if dtype in FLOATS else 1
    return with_followers(sketch, sketch.tuned(op, x, other, bias, alpha=alpha))

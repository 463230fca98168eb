import math
from typing import Any

from texeltwin.fuzz.generate.draft import Sketch, Value, grows
from texeltwin.reference.layout import MAX_RANK
from texeltwin.reference.ops.movement import sliced

HAS_DIMS = range(1, MAX_RANK + 1)


def any_dim(sketch: Sketch, x: Value) -> int:
    return x.rank - 1 - sketch.integer(0, x.rank - 1)


def some_dims(sketch: Sketch, x: Value) -> tuple[int, ...]:
    if not x.rank or sketch.chance(2):
        return ()
    first = any_dim(sketch, x)
    return tuple(dim for dim in range(x.rank) if dim == first or sketch.chance(25))


@grows("clone")
def clone(sketch: Sketch, op: str, dtype: str) -> Value:
    return sketch.node(op, sketch.tensor(dtype))


@grows("reshape", weight=4)
def reshape(sketch: Sketch, op: str, dtype: str) -> Value:
    """Deals out again the factors that every scenario has, with -1 for the rest."""
    x = sketch.tensor(dtype, least=1)
    counts = [math.prod(sizes) for sizes in zip(*x.dims)] or [1]
    shared, shape = math.gcd(*counts), []
    for _ in range(sketch.pick((1, 0, 2, 3, 1, 2, 3, 1, 2, 4, 4, 5, 6, 7))):
        shape.append(sketch.pick([n for n in range(1, min(shared, 64) + 1) if shared % n == 0]))
        shared //= shape[-1]
    shape.insert(sketch.integer(0, len(shape)), -1)
    return sketch.view(op, x, shape=tuple(shape))


@grows("permute", weight=4)
def permute(sketch: Sketch, op: str, dtype: str) -> Value:
    x = sketch.tensor(dtype)
    return sketch.view(op, x, dims=tuple(sketch.shuffled(range(x.rank))))


@grows("unsqueeze")
def unsqueeze(sketch: Sketch, op: str, dtype: str) -> Value:
    x = sketch.tensor(dtype, range(MAX_RANK))
    return sketch.view(op, x, dim=sketch.integer(0, x.rank))


@grows("select")
def select(sketch: Sketch, op: str, dtype: str) -> Value:
    x = sketch.tensor(dtype, HAS_DIMS, least=1)
    dim = any_dim(sketch, x)
    index = sketch.integer(0, x.least[dim] - 1)
    moving = tuple(min(index + 1, size - 1) for size in x.dims[dim])
    return sketch.view(
        op,
        x,
        dim=dim,
        index=sketch.pick((index, -1 - index)) if sketch.chance(75) else sketch.symbol(moving),
    )


@grows("expand")
def expand(sketch: Sketch, op: str, dtype: str) -> Value:
    x = sketch.tensor(dtype)
    ones = [dim for dim, size in enumerate(x.dims) if set(size) == {1}]
    size = sketch.symbol(sketch.size(5))
    shape: list[Any] = [-1] * x.rank
    if ones and sketch.chance(80):
        shape[sketch.pick(ones)] = size
    elif x.rank < MAX_RANK:
        shape.insert(0, size)
    return sketch.view(op, x, shape=tuple(shape))


def _window(sketch: Sketch, x: Value, symbolic: bool) -> dict[str, Any]:
    dim = any_dim(sketch, x)
    size = x.dims[dim]
    start = sketch.integer(0, max(min(size) - 1, 0))
    step = sketch.pick((1, 1, 1, 2, 3, 4))
    if symbolic and sketch.chance(25):
        return {
            "dim": dim,
            "start": start,
            "end": sketch.symbol(tuple(max(n - 1, start + 1) for n in size)),
            "step": step,
        }
    if sketch.chance(15):
        return {"dim": dim, "start": -1 - start, "end": None, "step": step}
    end = sketch.pick(
        (
            None,
            start + sketch.integer(1, size[0] + 1),
            2**63 - 1,
            -1 if min(size) > start + 1 else None,
        )
    )
    return {"dim": dim, "start": start, "end": end, "step": step}


@grows("slice", weight=4)
def slice_(sketch: Sketch, op: str, dtype: str) -> Value:
    x = sketch.tensor(dtype, HAS_DIMS)
    return sketch.view(op, x, **_window(sketch, x, symbolic=True))


@grows("slice_scatter", weight=2)
def slice_scatter(sketch: Sketch, op: str, dtype: str) -> Value:
    x = sketch.tensor(dtype, HAS_DIMS)
    window = _window(sketch, x, symbolic=False)
    dim, ends = window["dim"], (window["start"], window["end"], window["step"])
    dims = list(x.dims)
    dims[dim] = tuple(len(sliced(size, *ends)) for size in dims[dim])
    return sketch.node(op, x, sketch.shaped(dims, dtype), **window)


@grows("flip", weight=2)
def flip(sketch: Sketch, op: str, dtype: str) -> Value:
    x = sketch.tensor(dtype)
    return sketch.view(op, x, dims=some_dims(sketch, x))


@grows("unfold")
def unfold(sketch: Sketch, op: str, dtype: str) -> Value:
    x = sketch.tensor(dtype, range(1, MAX_RANK), least=1)
    dim = any_dim(sketch, x)
    return sketch.view(
        op, x, dim=dim, size=sketch.integer(1, min(x.least[dim], 5)), step=sketch.integer(1, 4)
    )


@grows("cat", weight=4)
def cat(sketch: Sketch, op: str, dtype: str) -> Value:
    x = sketch.tensor(dtype, HAS_DIMS)
    dim, pieces = any_dim(sketch, x), [x]
    across = x.numel // max(x.dims[dim][0], 1)
    for _ in range(sketch.pick((1, 1, 2, 3, 4, 6, 0))):
        dims = [
            *x.dims[:dim],
            sketch.size(max(600 // max(across, 1), 1) if across > 60 else 9),
            *x.dims[dim + 1 :],
        ]
        pieces.insert(
            sketch.integer(0, len(pieces)),
            sketch.source(dims, dtype, constant=30) if sketch.chance(80) else x,
        )
    return sketch.node(op, *pieces, dim=dim)


@grows("constant_pad_nd", weight=2)
def constant_pad_nd(sketch: Sketch, op: str, dtype: str) -> Value:
    x = sketch.tensor(dtype)
    before, after = [0] * x.rank, [0] * x.rank
    for dim in some_dims(sketch, x)[-2:]:
        before[dim] = max(sketch.pick((0, 1, 2, 4, -1, -2)), -x.least[dim])
        after[dim] = max(sketch.pick((1, 0, 3, -1)), -x.least[dim] - min(before[dim], 0))
    return sketch.node(op, x, sketch.number(dtype), before=tuple(before), after=tuple(after))

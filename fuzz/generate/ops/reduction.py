from texeltwin.fuzz.generate.draft import Sketch, Value, grows
from texeltwin.fuzz.generate.ops.movement import HAS_DIMS, any_dim, some_dims


def offset(sketch: Sketch, centres: bool) -> str | None:
    """For an op that takes the mean away, often data whose mean dwarfs its spread."""
    return "far below zero" if centres and sketch.chance(40) else None


@grows("sum", "mean", "amax", "amin", "var", weight=2)
def reduction(sketch: Sketch, op: str, dtype: str) -> Value:
    x = sketch.tensor(dtype, least=op in ("amax", "amin"), kind=offset(sketch, op == "var"))
    extra = {"correction": sketch.pick((1, 0, 2))} if op == "var" else {}
    return sketch.tuned(op, x, dims=some_dims(sketch, x), keepdim=sketch.chance(50), **extra)


@grows("argmax", "argmin")
def arg_extreme(sketch: Sketch, op: str, dtype: str) -> Value:
    x = sketch.tensor(dtype, HAS_DIMS, least=1)
    return sketch.tuned(op, x, dim=any_dim(sketch, x), keepdim=sketch.chance(50))


@grows("cumsum", weight=3)
def along_one_dim(sketch: Sketch, op: str, dtype: str) -> Value:
    x = sketch.tensor(dtype, HAS_DIMS)
    return sketch.tuned(op, x, dim=any_dim(sketch, x))

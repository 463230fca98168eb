from texeltwin.fuzz.generate.draft import MODERATE, Sketch, Value, grows
from texeltwin.fuzz.generate.ops.movement import HAS_DIMS
from texeltwin.fuzz.generate.ops.reduction import along_one_dim, offset

_EPSILONS = (1e-5, 1e-3, 0.5, 1e-12)

grows("softmax", "log_softmax", weight=2)(along_one_dim)


@grows("layer_norm", "rms_norm", weight=2)
def norm(sketch: Sketch, op: str, dtype: str) -> Value:
    x = sketch.tensor(dtype, HAS_DIMS, kind=offset(sketch, op == "layer_norm"))
    rank = min(sketch.pick((1, 1, 1, 2, 3)), x.rank)
    count = 2 if op == "layer_norm" else 1
    affine = [
        sketch.shaped(x.dims[-rank:], dtype, constant=80) if sketch.chance(70) else None
        for _ in range(count)
    ]
    return sketch.tuned(op, x, *affine, rank=rank, eps=sketch.pick(_EPSILONS))


def add_batch_norm(sketch: Sketch, x: Value, constant: float) -> Value:
    kinds = (MODERATE, MODERATE, MODERATE, "positive")
    vectors = [sketch.source(x.dims[1:2], x.dtype, kind, constant) for kind in kinds]
    return sketch.node("batch_norm", x, *vectors, eps=sketch.pick(_EPSILONS))


@grows("batch_norm", weight=2)
def batch_norm(sketch: Sketch, op: str, dtype: str) -> Value:
    return add_batch_norm(sketch, sketch.tensor(dtype, HAS_DIMS[1:]), constant=70)

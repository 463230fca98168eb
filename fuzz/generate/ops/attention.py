import numpy as np

from texeltwin.fuzz.generate.data import Random
from texeltwin.fuzz.generate.draft import MODERATE, Sketch, Value, grows
from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.layout import MAX_RANK


@grows("attention", weight=4)
def attention(sketch: Sketch, op: str, dtype: str) -> Value:
    q = sketch.tensor(dtype, range(2, MAX_RANK + 1), kind="signed")
    *batch, queries, depth = q.dims
    count, width = sketch.size(130 if q.numel < 200 else 17), sketch.size(17)
    if q.numel < 600 and sketch.chance(30):  # Enough of both for each invocation to loop.
        count, width = sketch.size(130, sketch.pick((9, 15, 30, 60))), sketch.size(40, 17)
    shared = sketch.broadcasting(batch)
    k = sketch.shaped([*shared, count, depth], dtype, MODERATE)
    v = sketch.source([*shared, count, width], dtype)

    def hiding(rng: Random, shape: Shape, _: int) -> Array:
        return np.where(rng.random(shape) < 0.4, -np.inf, rng.integers(-2, 1, shape)).astype(dtype)

    mask = None
    if sketch.chance(50):
        mask = sketch.source(
            sketch.broadcasting([*batch, queries, count]), dtype, hiding, constant=30
        )
    return sketch.tuned(op, q, k, v, mask, scale=sketch.pick((1.0, 0.25, 0.35, 8.0)))

import numpy as np

from texeltwin.fuzz.generate.data import Random
from texeltwin.fuzz.generate.draft import MODERATE, Draft, Value, generates
from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.layout import MAX_RANK


@generates("attention", weight=4)
def attention(draft: Draft, op: str, dtype: str) -> Value:
    q = draft.tensor(dtype, range(2, MAX_RANK + 1), kind="signed")
    *batch, queries, depth = q.dims
    count, width = draft.size(130 if q.numel < 200 else 17), draft.size(17)
    if q.numel < 600 and draft.chance(30):  # Enough keys and width for each thread to loop.
        count, width = draft.size(130, draft.pick((9, 15, 30, 60))), draft.size(40, 17)
    shared = draft.broadcasting(batch)
    k = draft.shaped([*shared, count, depth], dtype, MODERATE)
    v = draft.source([*shared, count, width], dtype)

    def hiding(rng: Random, shape: Shape, _: int) -> Array:
        return np.where(rng.random(shape) < 0.4, -np.inf, rng.integers(-2, 1, shape)).astype(dtype)

    mask = None
    if draft.chance(50):
        mask = draft.source(
            draft.broadcasting([*batch, queries, count]), dtype, hiding, constant=30
        )
    return draft.tuned(op, q, k, v, mask, scale=draft.pick((1.0, 0.25, 0.35, 8.0)))

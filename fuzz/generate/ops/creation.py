from texeltwin.fuzz.generate.draft import Draft, Value, generates
from texeltwin.reference.dtypes import FLOATS


@generates("full")
def full(draft: Draft, op: str, dtype: str) -> Value:
    dims = draft.sizes(draft.rank())
    shape = tuple(draft.symbol(size) if i == 0 else size[0] for i, size in enumerate(dims))
    return draft.node(op, draft.number(dtype), shape=shape, dtype=dtype)


@generates("arange")
def arange(draft: Draft, op: str, dtype: str) -> Value:
    count = draft.size(40)
    start = draft.pick((0, 3, -5, 2**40 if dtype == "int64" else 20))
    if len(set(count)) > 1:
        step = draft.integer(1, 3)
        return draft.node(
            op,
            start=start,
            end=draft.symbol(tuple(start + n * step for n in count)),
            step=step,
            dtype=dtype,
        )
    stride = draft.pick((1, 2, -1, -3, *((0.5, 0.1, -1.7) if dtype in FLOATS else ())))
    return draft.node(op, start=start, end=start + count[0] * stride, step=stride, dtype=dtype)

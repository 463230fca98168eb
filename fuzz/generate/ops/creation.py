from texeltwin.fuzz.generate.draft import Sketch, Value, grows
from texeltwin.reference.dtypes import FLOATS


@grows("full")
def full(sketch: Sketch, op: str, dtype: str) -> Value:
    dims = sketch.sizes(sketch.rank())
    shape = tuple(sketch.symbol(size) if i == 0 else size[0] for i, size in enumerate(dims))
    return sketch.node(op, sketch.number(dtype), shape=shape, dtype=dtype)


@grows("arange")
def arange(sketch: Sketch, op: str, dtype: str) -> Value:
    count = sketch.size(40)
    start = sketch.pick((0, 3, -5, 2**40 if dtype == "int64" else 20))
    if len(set(count)) > 1:
        step = sketch.integer(1, 3)
        return sketch.node(
            op,
            start=start,
            end=sketch.symbol(tuple(start + n * step for n in count)),
            step=step,
            dtype=dtype,
        )
    stride = sketch.pick((1, 2, -1, -3, *((0.5, 0.1, -1.7) if dtype in FLOATS else ())))
    return sketch.node(op, start=start, end=start + count[0] * stride, step=stride, dtype=dtype)

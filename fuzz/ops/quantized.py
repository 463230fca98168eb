from texeltwin.fuzz.sketch import Sketch, Value, grows
from texeltwin.reference.ops.quantized import ENCODINGS


@grows("dequantize", weight=2)
def dequantize(sketch: Sketch, op: str, dtype: str) -> Value:
    encoding = sketch.pick(tuple(ENCODINGS))
    rows, groups, stored = sketch.size(17), sketch.integer(1, 4), sketch.length(9)
    codes = sketch.source(
        [rows, *sketch.fixed(groups * stored)], ENCODINGS[encoding], "huge", constant=70
    )
    scales = sketch.source([rows, *sketch.fixed(groups)], dtype, constant=70)
    zeros = sketch.source(scales.dims, dtype, constant=70) if sketch.chance(50) else None
    return sketch.node(op, codes, scales, zeros, encoding=encoding)

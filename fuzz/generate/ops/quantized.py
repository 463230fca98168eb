from texeltwin.fuzz.generate.draft import Size, Sketch, Value, grows
from texeltwin.reference.ops.quantized import ENCODINGS


def dequantized(
    sketch: Sketch, rows: Size, groups: int, stored: int, encoding: str, dtype: str
) -> Value:
    """Each group of a row has `stored` bytes."""
    codes = sketch.source(
        [rows, *sketch.fixed(groups * stored)], ENCODINGS[encoding], "huge", constant=70
    )
    scales = sketch.source([rows, *sketch.fixed(groups)], dtype, constant=70)
    zeros = sketch.source(scales.dims, dtype, constant=70) if sketch.chance(50) else None
    return sketch.node("dequantize", codes, scales, zeros, encoding=encoding)


def quantized_matrix(sketch: Sketch, rows: Size, columns: int, dtype: str) -> Value:
    encoding = sketch.pick([x for x in ENCODINGS if columns % 2 == 0 or x.endswith("8")])
    stored = columns // 2 if encoding.endswith("4") else columns
    groups = sketch.pick([n for n in (1, 2, 3, stored // 16 or 1) if stored % n == 0])
    return dequantized(sketch, rows, groups, stored // groups, encoding, dtype)


@grows("dequantize", weight=2)
def dequantize(sketch: Sketch, op: str, dtype: str) -> Value:
    encoding = sketch.pick(tuple(ENCODINGS))
    return dequantized(
        sketch, sketch.size(17), sketch.integer(1, 4), sketch.length(9), encoding, dtype
    )

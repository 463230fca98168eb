from texeltwin.fuzz.generate.draft import Draft, Size, Value, generates
from texeltwin.reference.ops.quantized import ENCODINGS


def dequantized(
    draft: Draft, rows: Size, groups: int, stored: int, encoding: str, dtype: str
) -> Value:
    """Add a dequantize node whose rows have `groups` groups of `stored` bytes each."""
    codes = draft.source(
        [rows, *draft.fixed(groups * stored)], ENCODINGS[encoding], "huge", constant=70
    )
    scales = draft.source([rows, *draft.fixed(groups)], dtype, constant=70)
    zeros = draft.source(scales.dims, dtype, constant=70) if draft.chance(50) else None
    return draft.node("dequantize", codes, scales, zeros, encoding=encoding)


def quantized_matrix(draft: Draft, rows: Size, columns: int, dtype: str) -> Value:
    encoding = draft.pick([x for x in ENCODINGS if columns % 2 == 0 or x.endswith("8")])
    stored = columns // 2 if encoding.endswith("4") else columns
    groups = draft.pick([n for n in (1, 2, 3, stored // 16 or 1) if stored % n == 0])
    return dequantized(draft, rows, groups, stored // groups, encoding, dtype)


@generates("dequantize", weight=2)
def dequantize(draft: Draft, op: str, dtype: str) -> Value:
    encoding = draft.pick(tuple(ENCODINGS))
    return dequantized(draft, draft.size(17), draft.integer(1, 4), draft.length(9), encoding, dtype)

"""Large cases: a layer of a real network, or an op on a long, thin tensor."""

from collections.abc import Callable

import numpy as np

from texeltwin.fuzz.generate.draft import GENERATORS, MODERATE, Draft, OpGenerator, Size, Value
from texeltwin.fuzz.generate.ops.matrix import weight, with_fusable_ops
from texeltwin.reference.dtypes import FLOATS
from texeltwin.reference.op import registered
from texeltwin.reference.ops import OPS

# Kernels, drivers and index types have their limits and thresholds at these lengths.
_EDGES = (1024, 2048, 4096, 32768, 65536) * 4 + (2**20,) * 3
_LONGEST = 2**24
# A long tensor has about this many elements, unless its long dim alone has more.
_THIN_NUMEL = 2**17
# The most multiplications in a layer, which keeps one to about a second on a CPU.
_WORK = 2**25
_TOKENS = (1, 7, 64, 65, 77, 128, 197)
_WIDTHS = (384, 512, 576, 768, 1024, 1536, 2048, 3072, 4096, 5120, 8192, 11008, 14336)
_VOCABULARIES = (1000, 32000, 50257, 128256, 151936)
_KEYS = (64, 77, 197, 512, 1025, 1500, 2049, 4096, 8192)
# Channels, and the side of the image.
_FEATURE_MAPS = (
    (3, 224),
    (16, 112),
    (24, 56),
    (64, 56),
    (128, 28),
    (256, 14),
    (576, 14),
    (2048, 7),
)
# Input and output channels, kernel, stride, and the side of the image. No outputs means depthwise.
_CONVOLUTIONS = (
    *((3, 64, 7, 2, 224), (3, 32, 3, 2, 224), (3, 192, 16, 16, 224), (64, 64, 3, 1, 56)),
    *((128, 128, 3, 2, 56), (256, 256, 3, 1, 14), (512, 512, 3, 1, 7), (64, 256, 1, 1, 56)),
    *((2048, 512, 1, 1, 7), (960, 160, 1, 1, 7), (1024, 2048, 1, 2, 14), (32, 0, 3, 1, 112)),
    *((144, 0, 3, 2, 56), (240, 0, 5, 1, 28), (384, 0, 7, 1, 14)),
)
_LAYERS: dict[str, OpGenerator] = {}


def _layer(*ops: str) -> Callable[[OpGenerator], OpGenerator]:
    return registered(_LAYERS, ops)


def _varying(draft: Draft, top: int) -> Size:
    return (top, *(top - draft.integer(0, top // 2) for _ in range(draft.scenarios - 1)))


@_layer("matmul")
def _linear(draft: Draft, op: str, dtype: str) -> Value:
    rows, depth = draft.pick(_TOKENS), draft.pick(_WIDTHS)
    columns = draft.pick((64, 100, *_WIDTHS, *_VOCABULARIES))
    if columns * depth * max(rows, 16) > _WORK:
        columns = max(_WORK // depth // max(rows, 16) // 8 * 8, 64) + draft.pick((0, 0, 1))
        rows = min(rows, max(2 * _WORK // (depth * columns), 64))
    x = draft.source(
        [*draft.fixed(1)[: draft.integer(0, 1)], _varying(draft, rows), *draft.fixed(depth)],
        dtype,
    )
    other = weight(draft, draft.fixed(depth, columns), dtype, constant=85)
    bias = draft.source(draft.fixed(columns), dtype, constant=95) if draft.chance(60) else None
    return with_fusable_ops(draft, draft.tuned(op, x, other, bias, alpha=1))


@_layer("convolution")
def _convolution(draft: Draft, op: str, dtype: str) -> Value:
    inputs, outputs, kernel, stride, side = draft.pick(_CONVOLUTIONS)
    groups, outputs = (1, outputs) if outputs else (inputs, inputs)
    taps = inputs // groups * kernel**2
    while outputs * taps * (side // stride) ** 2 > _WORK:
        side, outputs = (side // 2, outputs) if side > 8 * stride else (side, outputs // 2)
    x = draft.source([*draft.fixed(1, inputs), _varying(draft, side), *draft.fixed(side)], dtype)
    padding = 0 if stride == kernel else kernel // 2
    result = draft.tuned(
        op,
        x,
        draft.source(draft.fixed(outputs, inputs // groups, kernel, kernel), dtype, MODERATE, 95),
        draft.source(draft.fixed(outputs), dtype, constant=95) if draft.chance(50) else None,
        packed_dim=2,
        stride=(stride, stride),
        padding=(padding, padding),
        dilation=(1, 1),
        transposed=False,
        output_padding=(0, 0),
        groups=groups,
    )
    return with_fusable_ops(draft, result, normalizable=True)


@_layer("attention")
def _attention(draft: Draft, op: str, dtype: str) -> Value:
    heads, depth, keys = draft.pick((1, 2, 3)), draft.pick((32, 64, 80, 128)), draft.pick(_KEYS)
    queries = max(min(draft.pick(_TOKENS), _WORK // (4 * heads * keys * depth)), 1)
    batch, rows, length = draft.fixed(1, heads), *draft.fixed(queries), _varying(draft, keys)
    q = draft.source([*batch, rows, *draft.fixed(depth)], dtype, "signed")
    k, v = (draft.source([*batch, length, *draft.fixed(depth)], dtype, "unit") for _ in "kv")
    mask = None
    if draft.chance(50):  # Causal, with the queries at the end of the keys.
        mask = draft.source(
            [rows, length],
            dtype,
            lambda _, shape, __: np.triu(np.full(shape, -np.inf, dtype), shape[1] - shape[0] + 1),
            constant=50,
        )
    return draft.tuned(op, q, k, v, mask, scale=depth**-0.5)


def _on_activations(draft: Draft, op: str, dtype: str) -> Value:
    """Add a tensor of a real network's shape, which the op's own generator then picks up."""
    channels, side = draft.pick(_FEATURE_MAPS)
    width = draft.pick(_WIDTHS + _VOCABULARIES)
    rows = max(min(draft.pick(_TOKENS), _THIN_NUMEL // width), 1)
    image = [*draft.fixed(1, channels), _varying(draft, side), *draft.fixed(side)]
    tokens = [_varying(draft, rows), *draft.fixed(width)]
    draft.source(image if OPS[op].takes_images or draft.chance(35) else tokens, dtype)
    return GENERATORS[op](draft, op, dtype)


def _long_and_thin(draft: Draft, op: str, dtype: str) -> Value:
    edge = _LONGEST if draft.chance(1) else draft.pick(_EDGES)
    draft.lengthen(edge + draft.pick((0, 1, -1, 1, 3, 4, 37)), _THIN_NUMEL)
    return GENERATORS[op](draft, op, dtype)


def generate_large(draft: Draft, op: str, dtype: str) -> Value:
    draft.allow_large()
    has_layer = op in _LAYERS and dtype in FLOATS
    if draft.chance(35 if has_layer else 70):
        return _long_and_thin(draft, op, dtype)
    return (_LAYERS[op] if has_layer else _on_activations)(draft, op, dtype)

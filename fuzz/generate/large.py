"""Large cases: a layer of a real network, or an op on a long, thin tensor."""

from collections.abc import Callable

import numpy as np

from texeltwin.fuzz.generate.draft import GROWERS, MODERATE, Grower, Size, Sketch, Value
from texeltwin.fuzz.generate.ops.matrix import weight, with_followers
from texeltwin.reference.dtypes import FLOATS
from texeltwin.reference.op import registered

# Kernels, drivers and index types change their ways at these lengths.
_EDGES = (1024, 2048, 4096, 32768, 65536) * 4 + (2**20,) * 3
_LONGEST = 2**24
# A long tensor has about this many elements, unless its one dim has more.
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
_LAYERS: dict[str, Grower] = {}


def _layer(*ops: str) -> Callable[[Grower], Grower]:
    return registered(_LAYERS, ops)


def _varying(sketch: Sketch, top: int) -> Size:
    return (top, *(top - sketch.integer(0, top // 2) for _ in range(sketch.scenarios - 1)))


@_layer("matmul")
def _linear(sketch: Sketch, op: str, dtype: str) -> Value:
    rows, depth = sketch.pick(_TOKENS), sketch.pick(_WIDTHS)
    columns = sketch.pick((64, 100, *_WIDTHS, *_VOCABULARIES))
    if columns * depth * max(rows, 16) > _WORK:
        columns = max(_WORK // depth // max(rows, 16) // 8 * 8, 64) + sketch.pick((0, 0, 1))
        rows = min(rows, max(2 * _WORK // (depth * columns), 64))
    x = sketch.source(
        [*sketch.fixed(1)[: sketch.integer(0, 1)], _varying(sketch, rows), *sketch.fixed(depth)],
        dtype,
    )
    other = weight(sketch, sketch.fixed(depth, columns), dtype, constant=85)
    bias = sketch.source(sketch.fixed(columns), dtype, constant=95) if sketch.chance(60) else None
    return with_followers(sketch, sketch.tuned(op, x, other, bias, alpha=1))


@_layer("convolution")
def _convolution(sketch: Sketch, op: str, dtype: str) -> Value:
    inputs, outputs, kernel, stride, side = sketch.pick(_CONVOLUTIONS)
    groups, outputs = (1, outputs) if outputs else (inputs, inputs)
    taps = inputs // groups * kernel**2
    while outputs * taps * (side // stride) ** 2 > _WORK:
        side, outputs = (side // 2, outputs) if side > 8 * stride else (side, outputs // 2)
    x = sketch.source(
        [*sketch.fixed(1, inputs), _varying(sketch, side), *sketch.fixed(side)], dtype
    )
    padding = 0 if stride == kernel else kernel // 2
    result = sketch.tuned(
        op,
        x,
        sketch.source(sketch.fixed(outputs, inputs // groups, kernel, kernel), dtype, MODERATE, 95),
        sketch.source(sketch.fixed(outputs), dtype, constant=95) if sketch.chance(50) else None,
        packed_dim=2,
        stride=(stride, stride),
        padding=(padding, padding),
        dilation=(1, 1),
        transposed=False,
        output_padding=(0, 0),
        groups=groups,
    )
    return with_followers(sketch, result, normalizable=True)


@_layer("attention")
def _attention(sketch: Sketch, op: str, dtype: str) -> Value:
    heads, depth, keys = sketch.pick((1, 2, 3)), sketch.pick((32, 64, 80, 128)), sketch.pick(_KEYS)
    queries = max(min(sketch.pick(_TOKENS), _WORK // (4 * heads * keys * depth)), 1)
    batch, rows, length = sketch.fixed(1, heads), *sketch.fixed(queries), _varying(sketch, keys)
    q = sketch.source([*batch, rows, *sketch.fixed(depth)], dtype, "signed")
    k, v = (sketch.source([*batch, length, *sketch.fixed(depth)], dtype, "unit") for _ in "kv")
    mask = None
    if sketch.chance(50):  # Causal, with the queries at the end of the keys.
        mask = sketch.source(
            [rows, length],
            dtype,
            lambda _, shape, __: np.triu(np.full(shape, -np.inf, dtype), shape[1] - shape[0] + 1),
            constant=50,
        )
    return sketch.tuned(op, q, k, v, mask, scale=depth**-0.5)


def _on_activations(sketch: Sketch, op: str, dtype: str) -> Value:
    """The op's own grower, which takes the tensor that it finds."""
    channels, side = sketch.pick(_FEATURE_MAPS)
    width = sketch.pick(_WIDTHS + _VOCABULARIES)
    rows = max(min(sketch.pick(_TOKENS), _THIN_NUMEL // width), 1)
    image = [*sketch.fixed(1, channels), _varying(sketch, side), *sketch.fixed(side)]
    tokens = [_varying(sketch, rows), *sketch.fixed(width)]
    sketch.source(image if "2d" in op or sketch.chance(35) else tokens, dtype)
    return GROWERS[op](sketch, op, dtype)


def _long_and_thin(sketch: Sketch, op: str, dtype: str) -> Value:
    edge = _LONGEST if sketch.chance(1) else sketch.pick(_EDGES)
    sketch.lengthen(edge + sketch.pick((0, 1, -1, 1, 3, 4, 37)), _THIN_NUMEL)
    return GROWERS[op](sketch, op, dtype)


def grow_large(sketch: Sketch, op: str, dtype: str) -> Value:
    sketch.allow_large()
    has_layer = op in _LAYERS and dtype in FLOATS
    if sketch.chance(35 if has_layer else 70):
        return _long_and_thin(sketch, op, dtype)
    return (_LAYERS[op] if has_layer else _on_activations)(sketch, op, dtype)

"""The layouts of convolution weights and biases."""

import numpy as np

from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.errors import Error, require
from texeltwin.reference.layout import Layout, ceil_div, round_up

# The four weight layouts of ExecuTorch, and the one that our buffer kernels read.
CONV_METHODS = ("sliding_window", "pointwise", "depthwise", "transposed", "rows")


def conv_packed_sizes(weight_sizes: Shape, method: str, groups: int = 1) -> Shape:
    """The sizes, (4, y, x), of the channels-packed tensor that holds a prepacked weight."""
    if method not in CONV_METHODS:
        raise Error(f"method must be one of {', '.join(CONV_METHODS)}, not {method!r}")
    require(len(weight_sizes) == 4, f"a convolution weight has rank 4, not sizes {weight_sizes}")
    first, second, height, width = weight_sizes
    require(groups > 0 and first % groups == 0, f"{groups} groups do not divide dim 0, {first}")
    if method == "depthwise":
        require(second == 1, f"a depthwise weight has size 1 in dim 1, not sizes {weight_sizes}")
        return (4, ceil_div(first, 4), height * width)
    if method == "pointwise":
        require(height == width == 1, f"a pointwise weight is 1x1, not sizes {weight_sizes}")
    outputs, inputs = first // groups, second
    if method == "transposed":
        outputs, inputs = inputs, outputs
    if method == "rows":
        return (4, groups * height * width * round_up(inputs), ceil_div(outputs, 4))
    return (4, groups * ceil_div(outputs, 4) * height, round_up(inputs) * width)


# Permutations of [group, output texel, output lane, input texel, input lane, height, width].
_STORED_ORDER = {
    "sliding_window": (0, 1, 5, 3, 6, 4, 2),
    "pointwise": (0, 1, 5, 3, 6, 4, 2),
    "transposed": (0, 1, 5, 6, 3, 4, 2),
    "rows": (0, 5, 6, 3, 4, 1, 2),
}


def prepack_conv(weight: Array, method: str, groups: int = 1) -> Array:
    """The texels, [z, y, x, lane], of a weight. Groups are packed one by one, down the y axis."""
    weight = np.asarray(weight)
    _, rows, columns = conv_packed_sizes(weight.shape, method, groups)
    first, second, height, width = weight.shape
    if method == "depthwise":
        taps = weight.reshape(first, height * width)
        return Layout(taps.shape, packed_dim=1, storage="texture_2d").pack(taps)
    grouped = weight.reshape(groups, first // groups, second, height, width)
    if method == "transposed":
        grouped = grouped.swapaxes(1, 2)[..., ::-1, ::-1]
    outputs, inputs = grouped.shape[1:3]
    padded = np.zeros((groups, round_up(outputs), round_up(inputs), height, width), weight.dtype)
    padded[:, :outputs, :inputs] = grouped
    split = padded.reshape(groups, ceil_div(outputs, 4), 4, ceil_div(inputs, 4), 4, height, width)
    return split.transpose(_STORED_ORDER[method]).reshape(1, rows, columns, 4)


def prepack_bias(bias: Array) -> Array:
    """The texels of a bias: one width-packed row."""
    bias = np.asarray(bias)
    require(bias.ndim == 1, f"a bias has rank 1, not sizes {bias.shape}")
    return Layout(bias.shape, packed_dim=0, storage="texture_2d").pack(bias)

"""Convolution. Constant weights are prepacked once; weights that are computed, on every run."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from texeltwin.accelerated.kernels.dispatch import Access, Choice, in_eights, lanes, space
from texeltwin.accelerated.kernels.tensor import Tensor, channels_last
from texeltwin.accelerated.lowering.context import Constant, Context, Prepack
from texeltwin.accelerated.lowering.each import copy, each_texel
from texeltwin.accelerated.lowering.gemm import epilogue
from texeltwin.accelerated.lowering.gemm.epilogue import Epilogue
from texeltwin.accelerated.lowering.gemm.tiles import Product
from texeltwin.accelerated.lowering.gemm.tuning import dispatch_product
from texeltwin.accelerated.lowering.registry import lowers
from texeltwin.reference.dtypes import Shape
from texeltwin.reference.graph import Placement
from texeltwin.reference.layout import ceil_div, round_up
from texeltwin.reference.ops.convolution import as_2d
from texeltwin.reference.prepack import CONV_METHODS, conv_packed_sizes

_MAX_DEPTHWISE_TILE = 4


class _Conv(NamedTuple):
    """A convolution in two dims."""

    weight_sizes: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    transposed: bool
    output_padding: Shape
    groups: int

    @property
    def kernel(self) -> Shape:
        return self.weight_sizes[2:]

    @property
    def group_inputs(self) -> int:
        return self.weight_sizes[0] // self.groups if self.transposed else self.weight_sizes[1]

    @property
    def group_outputs(self) -> int:
        return self.weight_sizes[1] if self.transposed else self.weight_sizes[0] // self.groups

    @property
    def is_depthwise(self) -> bool:
        return not self.transposed and self.group_inputs == self.group_outputs == 1

    def method(self, in_texture: bool) -> str:
        if self.transposed or self.is_depthwise:
            return "transposed" if self.transposed else "depthwise"
        if not in_texture:
            return "rows"
        return "pointwise" if self.kernel == (1, 1) else "sliding_window"

    def window(self, x: Tensor) -> dict[str, Any]:
        """The parameters of conv_window.glsl."""
        stride, padding, spacing = self.stride, self.padding, (1, 1)
        if self.transposed:
            padding = tuple(d * (k - 1) - p for d, k, p in zip(self.dilation, self.kernel, padding))
            stride, spacing = spacing, stride
        pairs = {
            "stride": stride,
            "padding": padding,
            "spacing": spacing,
            "dilation": self.dilation,
            "kernel": self.kernel,
            "size": x.sizes[-2:],
        }
        return {name: pair[::-1] for name, pair in pairs.items()}


def _two_dims(x: Tensor) -> Tensor:
    return x if len(x.sizes) == 4 else x.unsqueeze(2)


def _prepack(conv: _Conv, method: str, ctx: Context, weight: Tensor, packed: Tensor) -> Tensor:
    params = {
        "method": Choice(method, CONV_METHODS),
        "kernel": conv.kernel[::-1],
        "group_inputs": conv.group_inputs,
        "group_outputs": conv.groups if conv.is_depthwise else conv.group_outputs,
    }
    return each_texel(ctx, "conv_prepack", packed, {"x": _two_dims(weight)}, params, per_lane=[-3])


def _weights(ctx: Context, conv: _Conv, in_texture: bool) -> Access:
    """The prepacked weights, by (group, output texel, input texel, tap row, tap column, input)."""
    name, method = str(ctx.node.inputs[1]), conv.method(in_texture)
    sizes = conv_packed_sizes(conv.weight_sizes, method, conv.groups)
    placement = Placement("texture_2d" if in_texture else "buffer", packed_dim=2)
    prepack = functools.partial(_prepack, conv, method)
    if name in ctx.constants:
        key = (name, method, conv.groups, placement)
        how = Prepack(sizes, (method, conv.groups), prepack)
        packed = ctx.constant(Constant(key, name, ctx.constants[name].view, placement, how))
    else:
        packed = prepack(
            ctx, ctx.operand(1), ctx.scratch("weights", sizes, ctx.meta.dtype, placement)
        )
    _, down, along = packed.strides
    (height, width), inputs = conv.kernel, round_up(conv.group_inputs)
    quads = ceil_div(conv.group_outputs, 4)
    if method == "depthwise":
        strides = (0, down, 0, width * along, along, 0)
    elif method == "rows":
        tap = inputs * down
        strides = (height * width * tap, along, 4 * down, width * tap, tap, down)
    else:
        quad, tap = (4, inputs) if method == "transposed" else (4 * width, 4)
        strides = (quads * height * down, height * down, quad * along, down, tap * along, along)
    return Access(packed.strided((1,) * 7, (*strides, 1)))


def _untiled(
    ctx: Context, conv: _Conv, x: Tensor, weight: Access, y: Tensor, after: Epilogue
) -> None:
    params = {
        **conv.window(x),
        "group_inputs": conv.group_inputs,
        "group_outputs": conv.group_outputs,
        "packed_outputs": conv.groups if conv.is_depthwise else conv.group_outputs,
        **after.params,
    }
    inputs: dict[str, Tensor | Access] = {"x": x, "weight": weight, **after.tensors}
    each_texel(ctx, "conv", y, inputs, params, per_lane=range(-5, 0), loops=_untiled_loops(conv))


def _untiled_loops(conv: _Conv) -> int:
    return conv.kernel[0] * conv.kernel[1] * (conv.group_inputs + 2)


def _depthwise(
    ctx: Context, conv: _Conv, x: Tensor, weight: Access, y: Tensor, after: Epilogue
) -> None:
    small = max(conv.kernel) <= 7
    tileable = small and conv.dilation[1] == 1 and conv.stride[1] <= 2
    options = (1, 2, _MAX_DEPTHWISE_TILE) if tileable else (1,)
    # Tiles save loads, but a GPU first needs enough threads.
    enough = ctx.profile.depthwise_threads * ctx.limits.cores
    tile = ctx.choose(
        "tile", options, lambda: max(t for t in options if t == 1 or y.numel // (4 * t) >= enough)
    )
    batch, channels, height, width = y.sizes
    items = space((batch, ceil_div(channels, 4), height, ceil_div(width, tile)), y.dim_order)
    ctx.dispatch(
        "conv_depthwise",
        ceil_div(items.total, ctx.workgroup),
        lanes(y, -3),
        {"weight": weight, **{name: lanes(t, -3) for name, t in {"x": x, **after.tensors}.items()}},
        {
            "space": items,
            "tile": tile,
            "channels": channels,
            "output_width": width,
            **conv.window(x),
            **after.params,
        },
        loops=_untiled_loops(conv) // 3,
        MAX_TILE=_MAX_DEPTHWISE_TILE,
        KERNEL_LOOP="UNROLL" if small or not ctx.specialized else "",
    )


class _Phase(NamedTuple):
    """Along one axis: some of the outputs, as a plain convolution with some of the taps."""

    outputs: range
    taps: range
    padding: int
    dilation: int


def _phases(window: dict[str, Any], axis: int, size: int, transposed: bool) -> Iterator[_Phase]:
    """Split a transposed convolution, along one axis, into one plain convolution for each phase.

    Outputs that are `spacing` apart meet input pixels with the same taps, and gaps with the rest.
    Leaving out the gaps saves their work, and keeps an infinite weight from making a NaN of one.
    """
    names = ("kernel", "padding", "dilation", "spacing")
    kernel, padding, dilation, spacing = (window[name][axis] for name in names)
    common = math.gcd(spacing, dilation)
    # Output padding can add outputs that no tap reaches.
    reached = min(size, (window["size"][axis] - 1) * spacing + padding + 1) if transposed else size
    for start in range(min(spacing, reached)):
        corner = start - padding
        first = next((k for k in range(kernel) if (corner + k * dilation) % spacing == 0), kernel)
        yield _Phase(
            range(start, reached, spacing),
            range(first, kernel, spacing // common),
            -(corner + first * dilation) // spacing,
            dilation // common,
        )
    if reached < size:
        yield _Phase(range(max(reached, 0), size), range(0), 0, 1)


def _is_one_line(x: Tensor) -> bool:
    """Whether each line of pixels, and each image, follows on from the last."""
    (images, _, height, width), (image, _, line, pixel) = x.sizes, x.strides
    return line == width * pixel and (images == 1 or image == height * line)


def _outputs_in_eights(conv: _Conv, weight: Tensor) -> bool:
    group, texel, *inner, _ = weight.strides
    aligned = all(n % 8 == 0 for n in (conv.group_outputs, weight.offset, group, *inner))
    return aligned and texel == 4 and not weight.is_texture


def _tiled(
    ctx: Context, conv: _Conv, x: Tensor, weight: Access, y: Tensor, after: Epilogue
) -> None:
    window, results = conv.window(x), {"y": y, **after.tensors}
    phases = (_phases(window, i, y.sizes[3 - i], conv.transposed) for i in (0, 1))
    for across, down in itertools.product(*phases):
        tensors, taps = results, weight
        if conv.transposed:
            tensors = {
                name: t.slice(2, down.outputs).slice(3, across.outputs)
                for name, t in results.items()
            }
            taps = Access(weight.tensor.slice(3, down.taps).slice(4, across.taps))
        grouped = {
            name: lanes(t.split(1, conv.groups), -3) for name, t in {"x": x, **tensors}.items()
        }
        width, height = len(across.outputs), len(down.outputs)
        params = {
            "output_size": (width, height),
            "group_inputs": conv.group_inputs,
            "in_one_line": all(map(_is_one_line, tensors.values())),
            "padded": conv.transposed or any(conv.padding),
            **window,
            "padding": (across.padding, down.padding),
            "spacing": (1, 1),
            "dilation": (across.dilation, down.dilation),
            "kernel": (len(across.taps) or 1, len(down.taps) or 1),
            **after.params,
        }
        k_steps = len(across.taps) * len(down.taps) * ceil_div(conv.group_inputs, 4)
        product = Product(conv.groups, y.sizes[0] * height * width, conv.group_outputs, k_steps)
        target, inputs = grouped.pop("y"), {**grouped, "weight": taps}
        wide = in_eights(grouped["x"].tensor, -3) and _outputs_in_eights(conv, taps.tensor)
        with ctx.iteration() as part:
            dispatch_product(part, "conv_tiled", product, target, inputs, params, wide=wide)


@lowers("convolution", reads_image=True, writes_image=True)
def convolution(ctx: Context, **attrs: Any) -> Tensor:
    sizes = ctx.meta.shape
    result = ctx.result(channels_last(len(sizes)))
    if not result.numel:
        return result
    weight_sizes = ctx.metas[str(ctx.node.inputs[1])].shape
    if len(sizes) == 3:
        attrs, weight_sizes = as_2d(attrs), (*weight_sizes[:2], 1, weight_sizes[2])
    conv, x, y = _Conv(weight_sizes, **attrs), _two_dims(ctx.operand(0)), _two_dims(result)
    bias = ctx.operand(2, placement=Placement("texture_2d" if y.is_texture else None, packed_dim=0))
    tensors, params = epilogue.fused(ctx, bias.along_channels(sizes))
    after = Epilogue({name: _two_dims(t) for name, t in tensors.items()}, params)
    weight = _weights(ctx, conv, y.is_texture)
    # The tuned kernels write texels of four channels of one group.
    whole_texels = conv.is_depthwise or conv.groups == 1 or conv.group_outputs % 4 == 0
    suits = not y.is_texture or (y.lane_dim == -3 and whole_texels)
    tuned = _depthwise if conv.is_depthwise else _tiled
    too_long = 4 * _untiled_loops(conv) > ctx.max_loops
    if suits and (too_long or ctx.choose("tuned", (True, True, True, False), lambda: True)):
        tuned(ctx, conv, x, weight, y, after)
    elif too_long:
        detour = ctx.scratch("channels last", y.sizes, y.dtype, order=channels_last(4))
        tuned(ctx, conv, x, weight, detour, after)
        copy(ctx, detour, y)
    else:
        _untiled(ctx, conv, x, weight, y, after)
    return result

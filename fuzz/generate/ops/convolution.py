from typing import NamedTuple

from texeltwin.fuzz.generate.draft import MODERATE, Sketch, Value, grows
from texeltwin.fuzz.generate.ops.matrix import draws_wide, sliced_or_padded, with_followers
from texeltwin.reference.ops.convolution import span

_METHODS = (
    "sliding",
    "pointwise",
    "depthwise",
    "transposed",
    "grouped",
    "square depthwise",
    "sliding",
)


class _Axis(NamedTuple):
    kernel: int
    stride: int
    padding: int
    dilation: int
    output_padding: int


def _axis(sketch: Sketch, least: int, kernel: int, transposed: bool) -> _Axis:
    """Each attribute by itself, then only as much padding more or less as the input needs."""
    stride, dilation = sketch.pick((1, 1, 1, 1, 2, 2, 3, 4)), sketch.pick((1, 1, 1, 1, 2, 3))
    padding, reach = sketch.pick((0, 1, 0, 1, 2, 3)), span(kernel, dilation)
    if not transposed:
        return _Axis(kernel, stride, max(padding, -((least - reach) // 2)), dilation, 0)
    extra = sketch.integer(0, max(stride, dilation) - 1)
    return _Axis(
        kernel,
        stride,
        min(padding, ((least - 1) * stride + reach + extra - 1) // 2),
        dilation,
        extra,
    )


@grows("convolution", weight=26)
def convolution(sketch: Sketch, op: str, dtype: str) -> Value:
    if wide := draws_wide(sketch, dtype):
        dims = [sketch.size(2, 1), sketch.eights(24), sketch.size(6, 1), sketch.size(7, 1)]
        x = sketch.in_buffer(sketch.source(dims, dtype), 2)
    else:
        x = sketch.tensor(dtype, sketch.pick(((4,), (4,), (4,), (3,))), least=1, fixed=[1])
        x = sliced_or_padded(sketch, x, range(1, x.rank))
    channels, method = x.dims[1][0], sketch.pick(_METHODS)
    transposed, pixels = method == "transposed", x.numel // channels
    groups = channels if "depthwise" in method else 1
    if method == "grouped" or (method in ("transposed", "pointwise") and sketch.chance(25)):
        groups = sketch.pick([n for n in range(2, channels + 1) if channels % n == 0] or [1])
    outputs = (
        1
        if "depthwise" in method
        else sketch.length(max((400 if transposed else 3000) // (pixels * groups), 2))
    )
    if groups > 1 and outputs > 1 and sketch.chance(40):
        outputs = 4
    if wide and groups < channels:
        outputs = sketch.eights(24 if groups == 1 else 8)[0]
    most = 3 if channels // groups * outputs > 100 else 5
    kernel = [sketch.integer(1, most) for _ in x.dims[2:]]
    if method in ("pointwise", "square depthwise"):
        kernel = [1 if method == "pointwise" else sketch.pick((3, 5, 3, 5, 7, 9))] * len(kernel)
    axes = [_axis(sketch, least, size, transposed) for least, size in zip(x.least[2:], kernel)]
    _, stride, padding, dilation, output_padding = zip(*axes)
    channel_dims = (channels, outputs) if transposed else (outputs * groups, channels // groups)
    result = sketch.tuned(
        op,
        x,
        sketch.shaped(sketch.fixed(*channel_dims, *kernel), dtype, MODERATE, constant=88),
        sketch.source(sketch.fixed(outputs * groups), dtype, constant=88)
        if sketch.chance(60)
        else None,
        packed_dim=x.rank - 2,
        stride=stride,
        padding=padding,
        dilation=dilation,
        transposed=transposed,
        output_padding=output_padding,
        groups=groups,
    )
    if wide:
        sketch.in_buffer(result, 2)
    return with_followers(sketch, result, normalizable=True)

from typing import NamedTuple

from texeltwin.fuzz.generate.draft import MODERATE, Draft, Value, classifies, generates
from texeltwin.fuzz.generate.ops.matrix import sliced_or_padded, suits_wide_loads, with_fusable_ops
from texeltwin.reference.graph import Graph, Node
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


def _axis(draft: Draft, least: int, kernel: int, transposed: bool) -> _Axis:
    """Draw the attributes of one axis, then adjust the padding until the output is not empty."""
    stride, dilation = draft.pick((1, 1, 1, 1, 2, 2, 3, 4)), draft.pick((1, 1, 1, 1, 2, 3))
    padding, reach = draft.pick((0, 1, 0, 1, 2, 3)), span(kernel, dilation)
    if not transposed:
        return _Axis(kernel, stride, max(padding, -((least - reach) // 2)), dilation, 0)
    extra = draft.integer(0, max(stride, dilation) - 1)
    return _Axis(
        kernel,
        stride,
        min(padding, ((least - 1) * stride + reach + extra - 1) // 2),
        dilation,
        extra,
    )


@generates("convolution", weight=26)
def convolution(draft: Draft, op: str, dtype: str) -> Value:
    if wide := suits_wide_loads(draft, dtype):
        dims = [draft.size(2, 1), draft.multiple_of_eight(24), draft.size(6, 1), draft.size(7, 1)]
        x = draft.in_buffer(draft.source(dims, dtype), 2)
    else:
        x = draft.tensor(dtype, draft.pick(((4,), (4,), (4,), (3,))), least=1, fixed=[1])
        x = sliced_or_padded(draft, x, range(1, x.rank))
    channels, method = x.dims[1][0], draft.pick(_METHODS)
    transposed, pixels = method == "transposed", x.numel // channels
    groups = channels if "depthwise" in method else 1
    if method == "grouped" or (method in ("transposed", "pointwise") and draft.chance(25)):
        groups = draft.pick([n for n in range(2, channels + 1) if channels % n == 0] or [1])
    outputs = (
        1
        if "depthwise" in method
        else draft.length(max((400 if transposed else 3000) // (pixels * groups), 2))
    )
    if groups > 1 and outputs > 1 and draft.chance(40):
        outputs = 4
    if wide and groups < channels:
        outputs = draft.multiple_of_eight(24 if groups == 1 else 8)[0]
    most = 3 if channels // groups * outputs > 100 else 5
    kernel = [draft.integer(1, most) for _ in x.dims[2:]]
    if method in ("pointwise", "square depthwise"):
        kernel = [1 if method == "pointwise" else draft.pick((3, 5, 3, 5, 7, 9))] * len(kernel)
    axes = [_axis(draft, least, size, transposed) for least, size in zip(x.least[2:], kernel)]
    _, stride, padding, dilation, output_padding = zip(*axes)
    channel_dims = (channels, outputs) if transposed else (outputs * groups, channels // groups)
    result = draft.tuned(
        op,
        x,
        draft.shaped(draft.fixed(*channel_dims, *kernel), dtype, MODERATE, constant=88),
        draft.source(draft.fixed(outputs * groups), dtype, constant=88)
        if draft.chance(60)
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
        draft.in_buffer(result, 2)
    return with_fusable_ops(draft, result, normalizable=True)


@classifies("convolution")
def kernel_class(node: Node, graph: Graph) -> str:
    _, inputs, *kernel = graph.bounds[str(node.inputs[1])].shape
    method = "pointwise" if set(kernel) == {1} else "sliding"
    if node.attrs["transposed"]:
        method = "transposed"
    elif inputs == 1 and graph.bounds[node.output].shape[1] == node.attrs["groups"] > 1:
        method = "depthwise"
    return f"{len(kernel)}-D {method}"

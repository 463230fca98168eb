"""Reads an XNNPACK delegate blob. Its images are NHWC, and ours are NCHW."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from texeltwin.formats.aten import matrix, movement, pooling, reduction, sampling
from texeltwin.formats.aten.convolution import convolution
from texeltwin.formats.aten.creation import full_like
from texeltwin.formats.aten.elementwise import clamp, leaky_relu, where
from texeltwin.formats.aten.promotion import apply
from texeltwin.formats.builder import Tensor
from texeltwin.formats.executorch import schemas
from texeltwin.formats.executorch.blob import Context, call_label, constant_bytes, unwrap
from texeltwin.formats.executorch.flat import Record
from texeltwin.formats.executorch.schemas import TO_NCHW, TO_NHWC
from texeltwin.formats.importer import pick
from texeltwin.reference.errors import UnsupportedError, require
from texeltwin.reference.op import Meta
from texeltwin.reference.program_file import Held


def _padded(n: Record, fill: float, most: Sequence[float]) -> tuple[Tensor, tuple[int, int]]:
    """The input and a padding for both sides. One that PyTorch lacks is applied here."""
    if (n.top, n.left) == (n.bottom, n.right) and n.top <= most[0] and n.left <= most[1]:
        return n.x, (n.top, n.left)
    return movement.constant_pad_nd(n.x, [n.left, n.right, n.top, n.bottom], fill), (0, 0)


def _convolve(n: Record, x: Tensor, weight: Tensor, padding: Sequence[int]) -> Tensor:
    stride, dilation = (n.stride_h, n.stride_w), (n.dilation_h, n.dilation_w)
    transposed, extra = n.kind == "ConvTranspose2d", (n.extra_h, n.extra_w)
    # The weights of an fp16 node may be stored in fp32.
    weight, bias = weight.to(x.dtype), n.bias and n.bias.to(x.dtype)
    return convolution(x, weight, bias, stride, padding, dilation, transposed, extra, n.groups)


def _conv(n: Record) -> Tensor:
    x, padding = _padded(n, 0.0, (math.inf, math.inf))
    order = (3, 0, 1, 2) if n.kind == "DepthwiseConv2d" else TO_NCHW
    return _convolve(n, x, movement.permute(n.weight, order), padding)


def _conv_transpose(n: Record) -> Tensor:
    kernel = n.kernel_h, n.kernel_w
    groups = movement.reshape(n.weight, [n.groups, n.group_outputs, *kernel, n.group_inputs])
    weight = movement.flatten(movement.permute(groups, (0, 4, 1, 2, 3)), 0, 1)
    high, wide = min(n.top, n.bottom), min(n.left, n.right)
    crop = [wide - n.left, wide - n.right, high - n.top, high - n.bottom]
    return movement.constant_pad_nd(_convolve(n, n.x, weight, (high, wide)), crop)


def _max_pool(n: Record) -> Tensor:
    kernel, stride = (n.kernel_h, n.kernel_w), (n.stride_h, n.stride_w)
    x, padding = _padded(n, -math.inf, [size // 2 for size in kernel])
    return pooling.max_pool2d(x, kernel, stride, padding, (n.dilation_h, n.dilation_w))


def _avg_pool(n: Record) -> Tensor:
    """The padding is never counted."""
    kernel, stride = (n.kernel_h, n.kernel_w), (n.stride_h, n.stride_w)
    x, padding = _padded(n, 0.0, [size // 2 for size in kernel])
    mean = pooling.avg_pool2d(x, kernel, stride, padding, count_include_pad=False)
    if x == n.x:
        return mean
    inside = movement.constant_pad_nd(full_like(n.x, 1.0), [n.left, n.right, n.top, n.bottom])
    return mean.op("div", pooling.avg_pool2d(inside, kernel, stride))


def _argmax_pool(n: Record) -> list[Tensor]:
    """An index counts within its window, down each column in turn."""
    x, _ = _padded(n, -math.inf, (0, 0))
    values, places = pooling.max_pool2d_with_indices(x, (n.kernel_h, n.kernel_w))
    rows = places.op("floor_divide", x.size(-1)).op("remainder", n.kernel_h)
    columns = places.op("remainder", x.size(-1)).op("remainder", n.kernel_w)
    return [values, columns.op("mul", n.kernel_h).op("add", rows)]


def _fully_connected(n: Record) -> Tensor:
    weight = movement.transpose(n.weight) if n.flags & schemas.XNN_TRANSPOSED else n.weight
    return matrix.linear(n.x, weight.to(n.x.dtype), n.bias and n.bias.to(n.x.dtype))


def _depth_to_space(n: Record) -> Tensor:
    """On NHWC. Unlike in PyTorch's pixel shuffle, the place in the block varies slowest."""
    batch, height, width, _ = n.x.sizes
    blocks = movement.reshape(n.x, [batch, height, width, n.block, n.block, -1])
    rows = movement.permute(blocks, (0, 1, 3, 2, 4, 5))
    return movement.reshape(rows, [batch, height * n.block, width * n.block, -1])


def _slice(n: Record) -> Tensor:
    x: Tensor = n.x
    for dim, (start, size) in enumerate(zip(n.offsets, n.sizes)):
        x = movement.sliced(x, dim, start, start + size if size else None)
    return x


def _where_negative(x: Tensor, value: Tensor) -> Tensor:
    return where(x.op("lt", 0), value, x)


# Each takes the node with tensors in place of its ids. These work on NCHW.
_IMAGE_NODES: dict[str, Callable[[Record], Any]] = {
    "Conv2d": _conv,
    "DepthwiseConv2d": _conv,
    "ConvTranspose2d": _conv_transpose,
    "MaxPooling2d": _max_pool,
    "AvgPooling2d": _avg_pool,
    "ArgMaxPooling2d": _argmax_pool,
    "StaticResizeBilinear2D": lambda n: sampling.linear(
        n.x, [n.height, n.width], bool(n.flags & schemas.XNN_ALIGN_CORNERS), None
    ),
}
_NODES: dict[str, Callable[[Record], Any]] = {
    **dict.fromkeys(schemas.XNN_UNARY, lambda n: n.x.op(schemas.XNN_UNARY[n.kind])),
    **dict.fromkeys(schemas.XNN_BINARY, lambda n: apply(schemas.XNN_BINARY[n.kind], n.x, n.y)),
    # A node's limits and its result's dtype apply to every kind.
    **dict.fromkeys(("Clamp", "Convert", "Copy"), lambda n: n.x),
    "Square": lambda n: n.x.op("mul", n.x),
    "LeakyReLU": lambda n: leaky_relu(n.x, n.slope),
    "ELU": lambda n: _where_negative(n.x, n.x.op("expm1").op("mul", n.alpha)),
    "PReLU": lambda n: _where_negative(n.x, n.x.op("mul", n.y.to(n.x.dtype))),
    "Softmax": lambda n: n.x.op("softmax", dim=n.x.rank - 1),
    "GlobalAvgPooling2d": lambda n: reduction.mean(
        n.x, [-3, -2], bool(n.flags & schemas.XNN_KEEP_DIMS)
    ),
    "StaticMean": lambda n: reduction.mean(n.x, n.dims, bool(n.flags & schemas.XNN_KEEP_DIMS)),
    "StaticMax": lambda n: n.x.op(
        "amax", dims=n.dims, keepdim=bool(n.flags & schemas.XNN_KEEP_DIMS)
    ),
    "ApproxGelu": lambda n: n.x.op("gelu_tanh"),
    "DepthToSpace2d": _depth_to_space,
    "FullyConnected": _fully_connected,
    "BatchMatrixMultiply": lambda n: matrix.matmul(
        n.x, movement.transpose(n.y, -2, -1) if n.flags & schemas.XNN_TRANSPOSED else n.y
    ),
    "ScaledDotProductAttention": lambda n: matrix.attention(
        apply("mul", n.x, n.scale, dtype=n.x.dtype), n.keys, n.values, n.mask, scale=1.0
    ),
    "StaticReshape": lambda n: movement.reshape(n.x, [size or -1 for size in n.shape]),
    "StaticSlice": _slice,
    "StaticConstantPad": lambda n: movement.constant_pad_nd(
        n.x, [side for pair in zip(n.before[::-1], n.after[::-1]) for side in pair], n.fill
    ),
}


def results_of(node: Record) -> list[int]:
    return [index for name, index in vars(node.op).items() if name.startswith("out")]


def operands_of(node: Record) -> dict[str, int]:
    """The tensors that a node reads, by field. One that is left out has the id XNN_NONE."""
    kind = node.op.kind
    names = [
        x
        for x, field in schemas.XNN_NODE.members[kind].fields.items()
        if field is schemas.XNN_OPERAND
    ]
    if kind.startswith("Concatenate"):
        names = [f"x{i}" for i in range(int(kind[-1]))]
    return {name: getattr(node.op, name) for name in names}


class XnnpackBlob:
    def __init__(self, blob: memoryview, context: Context) -> None:
        self._context, self._importer = context, context.importer
        self._graph, self._data = unwrap(blob, schemas.XNNPACK_MAGIC, schemas.XNNPACK)
        self._entries: dict[int, Record] = {}
        for value in self._graph.values:
            entry = value.value
            if entry.kind == "Quantized":
                entry = entry.value
                entry.dtype = "a quantized XNNPACK type"
            self._entries[entry.id] = entry
        self._values: dict[int, Tensor] = {}
        # By a permutation's name: what it permuted, and how.
        self._permuted: dict[str, tuple[Tensor, Sequence[int]]] = {}
        self._inputs, self._outputs = map(self._external, (schemas.XNN_INPUT, schemas.XNN_OUTPUT))
        self.inputs: Mapping[int, Meta] = {at: self._declared(i) for at, i in self._inputs.items()}
        self.outputs: Sequence[int] = list(self._outputs)

    def _external(self, flag: int) -> dict[int, int]:
        return dict(sorted((x.position, x.id) for x in self._entries.values() if x.flags & flag))

    def _entry(self, index: int) -> Record:
        require(index in self._entries, f"it refers to tensor {index}, which it does not have")
        return self._entries[index]

    def _declared(self, index: int) -> Meta:
        return Meta(self._entry(index).sizes, self._entry(index).dtype)

    def _read(self, index: int) -> Tensor:
        if index not in self._values:
            number, graph = self._entry(index).constant, self._graph
            require(number, f"tensor {index} is read before anything writes it")
            if graph.constants:
                stored = pick(graph.constants, number, "constant")
                data = constant_bytes(stored, self._data, self._context.named)
            else:
                data = pick(graph.inline_constants, number, "constant").value
            array = self._importer.array(data, self._declared(index))
            self._values[index] = self._importer.builder.constant(array)
        return self._values[index]

    def _permute(self, x: Tensor, order: Sequence[int]) -> Tensor:
        """Joined with the permutation before it, so that a chain of image nodes stays NCHW."""
        source, first = self._permuted.get(x.name, (x, range(x.rank)))
        order = [first[dim] for dim in order]
        result = movement.permute(source, order)
        if result != source:
            self._permuted[result.name] = source, order
        return result

    def _node(self, node: Record) -> list[Tensor]:
        n, image = Record(**vars(node.op)), node.op.kind in _IMAGE_NODES
        if n.kind not in schemas.XNN_NODE.members:
            raise UnsupportedError(f"the XNNPACK node of {n.kind}")
        if image and n.flags & schemas.XNN_TENSORFLOW:
            raise UnsupportedError(f"{n.kind} in TensorFlow's mode")
        for name, index in operands_of(node).items():
            setattr(n, name, None if index == schemas.XNN_NONE else self._read(index))
        if image:
            n.x = self._permute(n.x, TO_NCHW)
            result = _IMAGE_NODES[n.kind](n)
        elif n.kind == "StaticTranspose":
            result = self._permute(n.x, n.order)
        elif n.kind.startswith("Concatenate"):
            result = movement.cat([getattr(n, name) for name in operands_of(node)], n.axis)
        else:
            result = _NODES[n.kind](n)
        results = result if isinstance(result, list) else [result]
        if node.limits:
            results[0] = clamp(results[0], node.limits.low, node.limits.high)
        return [self._permute(x, TO_NHWC) for x in results] if image else results

    def run(self, arguments: Mapping[int, Any]) -> list[Tensor]:
        for position, index in self._inputs.items():
            self._values[index] = self._importer.fit(arguments[position], self.inputs[position])
        for number, node in enumerate(self._graph.nodes):
            results = results_of(node)
            values = self._importer.step(
                call_label(self._context.label, number, node.op.kind),
                [self._declared(index) for index in results],
                functools.partial(self._node, node),
            )
            self._values.update(zip(results, values))
        self._record()
        return [self._read(index) for index in self._outputs.values()]

    def _record(self) -> None:
        """An image's NHWC form is seldom in the graph, since the next node permutes it back."""
        for index, value in self._values.items():
            self._context.held[index] = [Held(value.name)]
            if value.name in self._permuted:
                source, order = self._permuted[value.name]
                self._context.held[index].append(Held(source.name, tuple(order)))
            # A size of (1,) may stand for rank 0, which the runtime then cannot give back.
            if not self._entry(index).flags and self._entry(index).sizes != (1,):
                self._context.intermediates.append(index)

"""Core ops as XNNPACK nodes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from texeltwin.formats.executorch import partition_xnnpack, schemas
from texeltwin.formats.executorch.blob import BlobWriter, expressible, is_dynamic, number_as_tensor
from texeltwin.formats.executorch.flat import Record
from texeltwin.formats.executorch.schemas import TO_NCHW, TO_NHWC, XNN_NONE
from texeltwin.reference.dtypes import FLOATS, Array, Shape, dtype_of
from texeltwin.reference.graph import Graph, Node
from texeltwin.reference.op import Meta

_MAX_RANK, _MAX_PIECES = 6, 5
_KINDS = {op: kind for kind, op in (schemas.XNN_UNARY | schemas.XNN_BINARY).items()}
_KINDS |= {"clone": "Copy"}


class _Tensor(NamedTuple):
    id: int
    shape: Shape
    dtype: str


def _window(kernel: Shape, stride: Shape, padding: Shape, dilation: Shape) -> dict[str, int]:
    names = "kernel_h kernel_w stride_h stride_w top left bottom right dilation_h dilation_w"
    return dict(zip(names.split(), (*kernel, *stride, *padding, *padding, *dilation)))


def _permuted(shape: Shape, order: Sequence[int]) -> Shape:
    return tuple(shape[dim] for dim in order)


class XnnpackWriter:
    """Each `_op_NAME` takes a node and its attributes, and gives the tensor of its result."""

    def __init__(self, graph: Graph, as_exporter: bool) -> None:
        self._graph, self._metas, self._blob = graph, graph.bounds, BlobWriter()
        self._blob.add(np.empty(0))  # Constant 0 means none.
        self._values: list[Record] = []
        self._nodes: list[Record] = []
        self._tensors: dict[str, _Tensor] = {}
        self._dynamic, self._as_exporter = is_dynamic(graph), as_exporter

    def _new(self, shape: Shape, dtype: str, constant: int = 0) -> _Tensor:
        expressible(dtype in FLOATS, f"a tensor of {dtype}")
        expressible(len(shape) <= _MAX_RANK and all(shape), "an empty tensor, or a rank over 6")
        index = len(self._values)
        fields = {"rank": len(shape), "sizes": shape, "position": XNN_NONE, "id": index}
        self._values.append(Record(kind="Tensor", dtype=dtype, constant=constant, **fields))
        return _Tensor(index, shape, dtype)

    def _constant(self, array: Array) -> _Tensor:
        return self._new(array.shape, dtype_of(array), self._blob.add(array))

    def _get(self, name: str) -> _Tensor:
        if name not in self._tensors:
            data, meta = self._graph.constants.get(name), self._metas[name]
            expressible(isinstance(meta, Meta), "a symbolic integer")
            self._tensors[name] = self._new(*meta) if data is None else self._constant(data)
        return self._tensors[name]

    def _operand(self, node: Node, position: int = 0) -> _Tensor:
        x = node.inputs[position]
        if isinstance(x, str):
            return self._get(x)
        return self._constant(number_as_tensor(x, node.working_dtype(self._metas)))

    def _weight(self, name: Any) -> Array:
        expressible(name in self._graph.constants, "a weight that is not a constant")
        return self._graph.constants[name]

    def _bias(self, name: Any, dtype: Any) -> int:
        return XNN_NONE if name is None else self._constant(self._weight(name).astype(dtype)).id

    def _emit(self, kind: str, result: Meta, **fields: Any) -> _Tensor:
        out, limits = self._new(*result), fields.pop("limits", None)
        ids = {name: x.id if isinstance(x, _Tensor) else x for name, x in fields.items()}
        self._nodes.append(Record(op=Record(kind=kind, out=out.id, **ids), limits=limits))
        return out

    def _simple(self, kind: str, node: Node, **fields: Any) -> _Tensor:
        return self._emit(kind, self._metas[node.output], x=self._operand(node), **fields)

    def _transpose(self, x: _Tensor, order: Sequence[int]) -> _Tensor:
        expressible(order, "a tensor of rank 0")
        result = Meta(_permuted(x.shape, order), x.dtype)
        return self._emit("StaticTranspose", result, x=x, rank=len(order), order=order)

    def _image(self, kind: str, node: Node, **fields: Any) -> _Tensor:
        shape, dtype = self._metas[node.output]
        expressible(len(shape) == 4, "anything but a batch of 2-D images")
        x = self._transpose(self._operand(node), TO_NHWC)
        out = self._emit(kind, Meta(_permuted(shape, TO_NHWC), dtype), x=x, **fields)
        return self._transpose(out, TO_NCHW)

    def _view(self, x: _Tensor, node: Node, shape: Shape | None = None) -> _Tensor:
        """A 0 in `shape` is the one size that may vary."""
        result = self._metas[node.output]
        expressible(shape is not None or not self._dynamic, "sizes that may vary")
        shape = result.shape if shape is None else shape
        return self._emit("StaticReshape", result, x=x, rank=len(shape), shape=shape)

    def _window_of(self, node: Node, dim: int, start: int, size: int) -> _Tensor:
        expressible(not self._dynamic, "sizes that may vary")
        x = self._operand(node)
        offsets, sizes = [0] * len(x.shape), list(x.shape)
        offsets[dim], sizes[dim] = start, size
        fields = {"rank": len(sizes), "offsets": offsets, "sizes": sizes}
        return self._emit("StaticSlice", Meta(tuple(sizes), x.dtype), x=x, **fields)

    def _op_cast(self, node: Node, dtype: str) -> _Tensor:
        return self._simple("Copy" if dtype == self._operand(node).dtype else "Convert", node)

    def _op_relu(self, node: Node) -> _Tensor:
        return self._simple("Clamp", node, limits=Record(low=0.0, high=math.inf))

    def _numbers(self, node: Node) -> list[float]:
        expressible(not any(isinstance(x, str) for x in node.inputs[1:]), "a tensor for a number")
        return [number_as_tensor(x, "float32").item() for x in node.inputs[1:]]

    def _op_clamp(self, node: Node) -> _Tensor:
        low, high = self._numbers(node)
        expressible(low < high, "limits that are not in order")
        return self._simple("Clamp", node, limits=Record(low=low, high=high))

    def _op_leaky_relu(self, node: Node) -> _Tensor:
        return self._simple("LeakyReLU", node, slope=self._numbers(node)[0])

    def _op_softmax(self, node: Node, dim: int) -> _Tensor:
        x = self._operand(node)
        order = list(range(len(x.shape)))
        if dim == len(order) - 1:
            return self._simple("Softmax", node)
        order[dim], order[-1] = order[-1], dim
        x = self._transpose(x, order)
        return self._transpose(self._emit("Softmax", Meta(x.shape, x.dtype), x=x), order)

    def _op_matmul(self, node: Node, alpha: float) -> _Tensor:
        expressible(alpha == 1, "a scale")
        result, (_, b, bias) = self._metas[node.output], node.inputs
        constants = self._graph.constants
        if b in constants and (weight := self._weight(b)).ndim == 2:
            if bias in constants and self._weight(bias).shape == weight.shape[1:]:
                fused, bias = bias, None
            else:
                fused = None
            fields = {"weight": self._constant(weight), "bias": self._bias(fused, weight.dtype)}
            out = self._simple("FullyConnected", node, flags=schemas.XNN_TRANSPOSED, **fields)
        else:
            out = self._simple("BatchMatrixMultiply", node, y=self._operand(node, 1))
        return out if bias is None else self._emit("Add", result, x=out, y=self._operand(node, 2))

    def _op_convolution(
        self, node: Node, transposed: bool, output_padding: Shape, groups: int, **window: Shape
    ) -> _Tensor:
        # As the exporter does. An fp16 transposed convolution takes no other weights.
        weight = self._weight(node.inputs[1]).astype(np.float32, copy=False)
        expressible(weight.ndim == 4, "anything but a batch of 2-D images")
        kernel = weight.shape[2:]
        # [group, output, input, row, column]
        grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 1 + transposed)
        outputs, inputs = grouped.shape[1:3]
        depthwise = inputs == 1 and groups > 1 and not transposed
        filters = grouped.reshape(-1, inputs, *kernel)
        (extra_h, extra_w), (stride_h, stride_w) = output_padding, window["stride"]
        expressible(extra_h < stride_h and extra_w < stride_w, "output padding of a whole stride")
        return self._image(
            "ConvTranspose2d" if transposed else "DepthwiseConv2d" if depthwise else "Conv2d",
            node,
            weight=self._constant(filters.transpose((1, 2, 3, 0) if depthwise else TO_NHWC)),
            bias=self._bias(node.inputs[2], weight.dtype),
            group_inputs=inputs,
            group_outputs=outputs,
            groups=groups,
            extra_h=extra_h,
            extra_w=extra_w,
            **_window(kernel, **window),
        )

    def _op_max_pool2d(self, node: Node, ceil_mode: bool, **window: Shape) -> _Tensor:
        expressible(not ceil_mode, "ceil mode")
        return self._image("MaxPooling2d", node, flags=schemas.XNN_KEEP_DIMS, **_window(**window))

    def _op_avg_pool2d(
        self, node: Node, ceil_mode: bool, count_include_pad: bool, divisor: Any, **window: Shape
    ) -> _Tensor:
        counts_padding = count_include_pad and any(window["padding"])
        expressible(
            not (ceil_mode or divisor or counts_padding), "a count other than of its inputs"
        )
        return self._image(
            "AvgPooling2d", node, flags=schemas.XNN_KEEP_DIMS, **_window(**window, dilation=(0, 0))
        )

    def _op_mean(self, node: Node, dims: Shape, keepdim: bool, **_: Any) -> _Tensor:
        expressible(keepdim and set(dims) == {2, 3}, "any but that of each image, with keepdim")
        return self._image("GlobalAvgPooling2d", node, flags=schemas.XNN_KEEP_DIMS)

    def _op_adaptive_avg_pool2d(self, node: Node, size: Shape) -> _Tensor:
        expressible(size == (1, 1), "a size other than 1 by 1")
        return self._op_mean(node, (2, 3), keepdim=True)

    def _op_upsample_bilinear2d(
        self, node: Node, size: Shape, scales: Sequence[Any], align_corners: bool
    ) -> _Tensor:
        ratios = zip(scales, self._operand(node).shape[2:], size)
        exact = all(not scale or old * scale == new for scale, old, new in ratios)
        expressible(align_corners or (exact and not (self._dynamic and any(scales))), "scales")
        flags = schemas.XNN_ALIGN_CORNERS if align_corners else 0
        kind, (height, width) = "StaticResizeBilinear2D", size
        return self._image(kind, node, height=height, width=width, flags=flags)

    def _op_permute(self, node: Node, dims: Shape) -> _Tensor:
        return self._transpose(self._operand(node), dims)

    def _op_reshape(self, node: Node, shape: Shape) -> _Tensor:
        return self._view(self._operand(node), node, tuple(max(size, 0) for size in shape))

    def _op_unsqueeze(self, node: Node, dim: int) -> _Tensor:
        return self._view(self._operand(node), node)

    def _op_select(self, node: Node, dim: int, index: int) -> _Tensor:
        start = index % self._operand(node).shape[dim]
        return self._view(self._window_of(node, dim, start, 1), node)

    def _op_slice(self, node: Node, dim: int, start: int, end: int | None, step: int) -> _Tensor:
        expressible(step == 1, "a step")
        kept = range(self._operand(node).shape[dim])[start:end]
        return self._window_of(node, dim, kept.start, len(kept))

    def _op_cat(self, node: Node, dim: int) -> _Tensor:
        count = len(node.inputs)
        expressible(2 <= count <= _MAX_PIECES, "one piece, or more than five")
        pieces = {
            f"x{i}": self._operand(node, i) if i < count else XNN_NONE for i in range(_MAX_PIECES)
        }
        return self._emit(f"Concatenate{count}", self._metas[node.output], axis=dim, **pieces)

    def _op_constant_pad_nd(self, node: Node, before: Shape, after: Shape) -> _Tensor:
        expressible(min(before + after, default=-1) >= 0, "a negative amount, or rank 0")
        (fill,) = self._numbers(node)
        return self._simple("StaticConstantPad", node, before=before, after=after, fill=fill)

    def add(self, node: Node) -> None:
        expressible(not node.symbols, "a symbolic integer")
        if self._as_exporter:
            partition_xnnpack.check(self._graph, node)
        if node.op in _KINDS:
            second = {"y": self._operand(node, 1)} if len(node.inputs) == 2 else {}
            self._tensors[node.output] = self._simple(_KINDS[node.op], node, **second)
            return
        write: Callable[..., _Tensor] | None = getattr(self, f"_op_{node.op}", None)
        expressible(write, "the format has no such node")
        assert write
        self._tensors[node.output] = write(node, **node.attrs)

    def finish(self) -> bytes:
        inputs = [self._get(x.name).id for x in self._graph.inputs]
        outputs = [self._get(name).id for name in self._graph.outputs]
        for position, index in enumerate(inputs + outputs):
            flag = schemas.XNN_INPUT if position < len(inputs) else schemas.XNN_OUTPUT
            self._values[index].position, self._values[index].flags = position, flag
        return self._blob.wrap(
            schemas.XNNPACK_MAGIC,
            schemas.XNNPACK,
            nodes=self._nodes,
            values=[Record(value=value) for value in self._values],
            externals=len(inputs) + len(outputs),
            inputs=inputs,
            outputs=outputs,
        )


# The core ops that it can write, given suitable operands.
OPS = frozenset([*_KINDS, *(name[4:] for name in vars(XnnpackWriter) if name.startswith("_op_"))])

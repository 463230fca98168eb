"""Core ops as the calls that ExecuTorch's Vulkan runtime registers."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from texeltwin.formats.executorch import partition_vulkan
from texeltwin.formats.executorch.blob import BlobWriter, expressible, is_dynamic, number_as_tensor
from texeltwin.formats.executorch.flat import Record
from texeltwin.formats.executorch.schemas import VULKAN, VULKAN_DTYPE, VULKAN_MAGIC
from texeltwin.formats.executorch.vulkan import PREPACK
from texeltwin.formats.torch_source import leaves_out_stride
from texeltwin.reference.dtypes import FLOATS, Array, dtype_of
from texeltwin.reference.graph import Graph, Node, Placement, Sym
from texeltwin.reference.inputs import Input, IntInput
from texeltwin.reference.layout import DEFAULT_AXIS_MAP, PACKED_DIMS
from texeltwin.reference.op import Meta
from texeltwin.reference.ops.sampling import GRID_MODES, GRID_PADDINGS

_OPEN_END = 2**63 - 1
# How a caller passes a symbolic integer, since the runtime takes no plain one that varies.
INTEGER = Meta((1,), "int32")
_PRODUCTS_AND_NORMS = (
    "mm bmm addmm linear convolution native_layer_norm _native_batch_norm_legit_no_training"
)
# These ops prepack their own constants, except for the argument at the given position.
_PREPACKING = {f"aten.{name}.default": 0 for name in _PRODUCTS_AND_NORMS.split()}
_PREPACKING |= {"aten.embedding.default": 1, "et_vk.rms_norm.default": 0}


class _Value(NamedTuple):
    name: str
    meta: Any
    data: Array | None


class _Call(NamedTuple):
    name: str
    arguments: Sequence[Any]
    # For ops with several results: None marks the one that we want, among the others.
    results: Sequence[Meta | None] = ()


def _aten(name: str, *arguments: Any, results: Sequence[Meta | None] = ()) -> _Call:
    return _Call(f"aten.{name}" if "." in name else f"aten.{name}.default", arguments, results)


def _is_tensor(x: Any) -> bool:
    return isinstance(x, _Value) and isinstance(x.meta, Meta)


def _tensor(n: Any, x: Any) -> Any:
    expressible(_is_tensor(x) or not isinstance(x, _Value), "a symbolic integer as an operand")
    return x if _is_tensor(x) else number_as_tensor(x, n.working)


def _number(x: Any) -> Any:
    expressible(not isinstance(x, _Value), "a tensor or symbolic integer in place of a number")
    return x


def _binary(name: str, *rest: Any) -> Callable[[Any], _Call]:
    return lambda n: _aten(name, *(_tensor(n, x) for x in n.x), *rest)


def _clamp(n: Any) -> _Call:
    """An open end is Null, as the exporter writes it."""
    ends = zip(map(_number, n.x[1:]), (-math.inf, math.inf))
    return _aten("clamp", _tensor(n, n.x[0]), *(None if x == end else x for x, end in ends))


def _by_number(n: Any) -> bool:
    return _is_tensor(n.x[0]) and not isinstance(n.x[1], _Value)


def _pow(n: Any) -> _Call:
    if _by_number(n) and n.working in FLOATS:
        return _aten("pow.Tensor_Scalar", *n.x)
    return _binary("pow.Tensor_Tensor")(n)


def _compare(n: Any) -> _Call:
    if _by_number(n):
        return _aten(f"{n.op}.Scalar", *n.x)
    expressible(n.op != "ne", "two tensors")
    return _binary(f"{n.op}.Tensor")(n)


def _matmul(n: Any) -> _Call:
    a, b, bias = n.x
    ranks = len(a.meta.shape), len(b.meta.shape)
    if ranks == (2, 2) and bias:
        return _aten("addmm", bias, a, b, 1, n.alpha)
    expressible(n.alpha == 1, "a scale without a bias")
    if ranks == (2, 2):
        return _aten("mm", a, b)
    if ranks[1] == 2 and b.data is not None:
        return _aten("linear", a, b._replace(data=b.data.T), bias)
    batched = ranks == (3, 3) and a.meta.shape[0] == b.meta.shape[0]
    expressible(batched and not bias, "batches that broadcast, or that have a bias")
    return _aten("bmm", a, b)


def _convolution(n: Any) -> _Call:
    attrs = n.stride, n.padding, n.dilation, n.transposed, n.output_padding, n.groups
    return _aten("convolution", *n.x, *attrs)


def _max_pool(n: Any) -> _Call:
    shape, attrs = n.result.shape, (n.kernel, n.stride, n.padding, n.dilation, n.ceil_mode)
    values = n.op == "max_pool2d"
    results = [None, Meta(shape, "int32")] if values else [Meta(shape, n.working), None]
    return _aten("max_pool2d_with_indices", n.x[0], *attrs, results=results)


def _layer_norm(n: Any) -> _Call:
    x, weight, bias = n.x
    shape = n.result.shape[: -n.rank]
    statistic = Meta(shape + (1,) * n.rank, n.working)
    arguments = x, n.result.shape[-n.rank :], weight, bias, n.eps
    return _aten("native_layer_norm", *arguments, results=[None, statistic, statistic])


def _batch_norm(n: Any) -> _Call:
    arguments, unused = [*n.x, 0.1, n.eps], Meta((0,), n.working)
    return _aten("_native_batch_norm_legit_no_training", *arguments, results=[None, unused, unused])


def _rms_norm(n: Any) -> _Call:
    expressible(n.rank == 1 and n.x[1], "several dims, or no weight")
    return _Call("et_vk.rms_norm.default", [*n.x, n.eps])


def _reduce(name: str, *rest: Any) -> Callable[[Any], _Call]:
    def call(n: Any) -> _Call:
        expressible(n.dims or not n.x[0].meta.shape, "no dims, which ATen takes to mean all")
        return _aten(name, n.x[0], n.dims, *(rest or [n.keepdim]))

    return call


def _var(n: Any) -> _Call:
    expressible(n.correction in (0, 1), "a correction other than 0 or 1")
    return _reduce("var.dim", bool(n.correction), n.keepdim)(n)


def _adaptive_avg_pool(n: Any) -> _Call:
    expressible(n.size == (1, 1), "a size other than 1 by 1")
    return _aten("mean.dim", *n.x, [-1, -2], True, None)


def _index_select(n: Any) -> _Call:
    x, index = n.x
    if n.wrap:
        return _aten("index.Tensor", x, [*[None] * n.dim, index])
    if len(index.meta.shape) == 1:
        return _aten("index_select", x, n.dim, index)
    expressible(n.dim == 0 and len(x.meta.shape) == 2, "an index of several dims, but no table")
    return _aten("embedding", x, index, -1, False, False)


def _upsample(n: Any) -> _Call:
    expressible(len(n.x[0].meta.shape) == 4, "resizing an image that has no batch dim")
    corners = [n.align_corners] if n.op == "upsample_bilinear2d" else []
    if not any(n.scales):
        return _aten(f"{n.op}.vec", n.x[0], n.size, *corners, None)
    scaled = (math.floor(size * (s or 0)) for size, s in zip(n.x[0].meta.shape[2:], n.scales))
    expressible(tuple(scaled) == n.size, "scales that do not give the size")
    return _aten(f"{n.op}.vec", n.x[0], None, *corners, list(map(float, n.scales)))


def _pad(n: Any) -> _Call:
    amounts = [side for pair in zip(n.before[::-1], n.after[::-1]) for side in pair]
    return _aten("constant_pad_nd", n.x[0], amounts, _number(n.x[1]))


def _grid_sampler(n: Any) -> _Call:
    modes = GRID_MODES.index(n.mode), GRID_PADDINGS.index(n.padding)
    return _aten("grid_sampler_2d", *n.x, *modes, n.align_corners)


_UNARY = (
    "abs bitwise_not cos exp hardsigmoid hardswish log10 neg relu round rsqrt sigmoid sin sqrt "
    "tan tanh"
)
# dtype, layout, device and pin_memory.
_FACTORY = (None,) * 4
# Each takes a node's attributes, with its operands as `x`, its working dtype and its result.
_CALLS: dict[str, Callable[[Any], _Call]] = {
    **dict.fromkeys(_UNARY.split(), lambda n: _aten(n.op, *n.x)),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), _compare),
    **dict.fromkeys(
        ("sym_add", "sym_sub", "sym_mul", "sym_floordiv"), lambda n: _Call(n.op[4:], n.x)
    ),
    **{op: _binary(f"{op}.Tensor") for op in ("mul", "div", "bitwise_and", "bitwise_or")},
    **{op: _binary(f"{op}.Tensor", 1) for op in ("add", "sub")},
    **dict.fromkeys(("softmax", "log_softmax"), lambda n: _aten(f"_{n.op}", *n.x, n.dim, False)),
    **dict.fromkeys(("argmax", "argmin"), lambda n: _aten(n.op, *n.x, n.dim, n.keepdim)),
    **dict.fromkeys(("max_pool2d", "max_pool2d_indices"), _max_pool),
    **dict.fromkeys(("upsample_nearest2d", "upsample_bilinear2d"), _upsample),
    "sym_size": lambda n: _Call("sym_size.int", [*n.x, n.dim]),
    "gelu": lambda n: _aten("gelu", *n.x, "none"),
    "gelu_tanh": lambda n: _aten("gelu", *n.x, "tanh"),
    "leaky_relu": lambda n: _aten("leaky_relu", _tensor(n, n.x[0]), _number(n.x[1])),
    "clamp": _clamp,
    "floor_divide": _binary("div.Tensor_mode", "floor"),
    "div_trunc": _binary("div.Tensor_mode", "trunc"),
    "pow": _pow,
    "minimum": _binary("minimum"),
    "where": _binary("where.self"),
    "cast": lambda n: _aten("_to_copy", *n.x, *_FACTORY, False, None),
    "clone": lambda n: _aten("clone", *n.x, None),
    "full": lambda n: _aten("full", n.shape, _number(n.x[0]), *_FACTORY),
    "arange": lambda n: _aten("arange.start_step", n.start, n.end, n.step, *_FACTORY),
    "reshape": lambda n: _aten("view_copy", *n.x, n.shape),
    "permute": lambda n: _aten("permute_copy", *n.x, n.dims),
    "unsqueeze": lambda n: _aten("unsqueeze_copy", *n.x, n.dim),
    "select": lambda n: _aten("select_copy.int", *n.x, n.dim, n.index),
    "expand": lambda n: _aten("expand_copy", *n.x, n.shape, False),
    "slice": lambda n: _aten(
        "slice_copy.Tensor", *n.x, n.dim, n.start, _OPEN_END if n.end is None else n.end, n.step
    ),
    "flip": lambda n: _aten("flip", *n.x, n.dims),
    "unfold": lambda n: _aten("unfold_copy", *n.x, n.dim, n.size, n.step),
    "cat": lambda n: _aten("cat", n.x, n.dim),
    "constant_pad_nd": _pad,
    "index_select": _index_select,
    "gather": lambda n: _aten("gather", n.x[0], n.dim, n.x[1], False),
    "sum": lambda n: _reduce("sum.dim_IntList", n.keepdim, None)(n),
    "mean": lambda n: _reduce("mean.dim", n.keepdim, None)(n),
    "amax": _reduce("amax"),
    "amin": _reduce("amin"),
    "var": _var,
    "matmul": _matmul,
    "attention": lambda n: _Call("et_vk.sdpa.default", [*n.x, n.scale]),
    "convolution": _convolution,
    "avg_pool2d": lambda n: _aten(
        n.op, *n.x, n.kernel, n.stride, n.padding, n.ceil_mode, n.count_include_pad, n.divisor
    ),
    "adaptive_avg_pool2d": _adaptive_avg_pool,
    "grid_sampler_2d": _grid_sampler,
    "layer_norm": _layer_norm,
    "batch_norm": _batch_norm,
    "rms_norm": _rms_norm,
}
# The core ops that it can write, given suitable operands.
OPS = frozenset(_CALLS)
_KINDS = {bool: "Bool", int: "Int", float: "Double"}


class VulkanWriter:
    def __init__(self, graph: Graph, as_exporter: bool) -> None:
        self._graph, self._blob, self._as_exporter = graph, BlobWriter(), as_exporter
        self._values: list[Record] = []
        self._calls: list[Record] = []
        self._ids: dict[str, int] = {}
        self._inputs = [self._input(x) for x in graph.inputs]

    def _input(self, x: Input | IntInput) -> int:
        if isinstance(x, Input):
            return self._id(x.name)
        holder, zero = self._tensor(INTEGER), self._argument(0)
        self._emit(partition_vulkan.READ_INTEGER, [holder, zero, zero], self._id(x.name))
        return holder

    def _new(self, kind: str, **fields: Any) -> int:
        self._values.append(Record(value=Record(kind=kind, **fields)))
        return len(self._values) - 1

    def _tensor(self, meta: Meta, place: Placement | None = None, constant: int = -1) -> int:
        place = place or Placement()
        expressible(meta.dtype in VULKAN_DTYPE.numbers, f"a tensor of {meta.dtype}")
        expressible(place.axis_map == DEFAULT_AXIS_MAP, "an axis map other than the default")
        return self._new(
            "Tensor",
            dtype=meta.dtype,
            sizes=meta.shape,
            constant=constant,
            memory=-1,
            storage=place.storage,
            layout=None if place.packed_dim is None else PACKED_DIMS[place.packed_dim],
        )

    def _constant(self, array: Array) -> int:
        if self._as_exporter and array.dtype == np.int64:
            array = array.astype(np.int32)
        # ExecuTorch's Python parser needs the key, though XNNPACK's runtime would look it up.
        index = self._blob.add(array, key="")
        return self._tensor(Meta(array.shape, dtype_of(array)), constant=index)

    def _emit(self, name: str, arguments: Sequence[int], result: int) -> int:
        self._calls.append(Record(node_id=len(self._calls), name=name, args=[*arguments, result]))
        return result

    def _id(self, name: str) -> int:
        if name not in self._ids:
            meta, place = self._graph.bounds[name], self._graph.placements.get(name)
            is_tensor = isinstance(meta, Meta)
            if not is_tensor:
                expressible(abs(meta) < 2**31, "a symbolic integer past 32 bits")
            index = self._tensor(meta, place) if is_tensor else self._new("SymInt", value=0)
            if name in self._graph.constants:
                self._emit(PREPACK, [self._constant(self._graph.constants[name])], index)
            self._ids[name] = index
        return self._ids[name]

    def _argument(self, x: Any, raw: bool = False) -> int:
        """With `raw`, a constant stays on the host, for its op to pack as it likes."""
        if raw and isinstance(x, _Value) and x.data is not None:
            return self._constant(x.data)
        if isinstance(x, _Value | Sym):
            return self._id(x.name)
        if isinstance(x, np.ndarray):
            return self._emit(PREPACK, [self._constant(x)], self._tensor(Meta((), dtype_of(x))))
        if isinstance(x, list | tuple):
            kinds = {_KINDS.get(type(item)) for item in x} or {"Int"}
            if len(kinds) == 1 and None not in kinds:
                return self._new(f"{kinds.pop()}List", value=x)
            return self._new("ValueList", value=[self._argument(item) for item in x])
        if x is None:
            return self._new("Null")
        return self._new("String" if isinstance(x, str) else _KINDS[type(x)], value=x)

    def add(self, node: Node) -> None:
        expressible(node.op in _CALLS, "the runtime has no such op")
        metas, constants = self._graph.bounds, self._graph.constants
        result = metas[node.output]
        operands = [
            _Value(x, metas[x], constants.get(x)) if isinstance(x, str) else x for x in node.inputs
        ]
        working = isinstance(result, Meta) and node.working_dtype(metas)
        attrs = dict(node.attrs)
        if self._as_exporter and "kernel" in attrs and leaves_out_stride(node):
            attrs["stride"] = ()  # No pass of the exporter fills it in.
        call = _CALLS[node.op](
            SimpleNamespace(op=node.op, x=operands, working=working, result=result, **attrs)
        )
        if self._as_exporter:
            partition_vulkan.check(node, metas)
        arguments = [
            self._argument(x, raw=i != _PREPACKING.get(call.name, i))
            for i, x in enumerate(call.arguments)
        ]
        index = self._id(node.output)
        if call.results:
            place = self._graph.placements.get(node.output)
            members = [self._tensor(meta, place) if meta else index for meta in call.results]
            index = self._new("ValueList", value=members)
        self._emit(call.name, arguments, index)

    def finish(self) -> bytes:
        outputs = [self._id(name) for name in self._graph.outputs]
        if self._as_exporter:
            partition_vulkan.lower(self._values, self._calls, outputs, is_dynamic(self._graph))
        return self._blob.wrap(
            VULKAN_MAGIC,
            VULKAN,
            inputs=self._inputs,
            outputs=outputs,
            calls=self._calls,
            values=self._values,
            shaders=[],
        )

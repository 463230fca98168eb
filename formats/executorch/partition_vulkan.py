"""What ExecuTorch's Vulkan partitioner accepts, and what its passes then do to the calls.

It follows `op_registry.py` and `TagMemoryMetaPass` of ExecuTorch 1.5, with their default options.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from texeltwin.formats.executorch.blob import expressible
from texeltwin.formats.executorch.flat import Record
from texeltwin.formats.executorch.vulkan import PREPACK
from texeltwin.reference.dtypes import FLOATS
from texeltwin.reference.graph import Metas, Node
from texeltwin.reference.layout import PACKED_DIMS, Layout
from texeltwin.reference.op import Meta

# Storages with packings, in the exporter's order of preference.
_Tags = tuple[tuple[str, str], ...]
_TEXTURES = tuple(("texture_3d", x) for x in PACKED_DIMS)
_BUFFERS = tuple(("buffer", x) for x in PACKED_DIMS)
_ANY = _TEXTURES + _BUFFERS
_HEIGHT, _CHANNELS, _CONTIGUOUS_BUFFER = _TEXTURES[1:2], _TEXTURES[2:], _BUFFERS[:1]
_CONTIGUOUS = _TEXTURES[:1] + _CONTIGUOUS_BUFFER
_NUMBERS = (*FLOATS, "int32", "int64")
_ALL = (*_NUMBERS, "bool")
_TEXTURE_RANK = 4
# The largest texture that the exporter uses, in texels along x, y and z.
_TEXTURE_LIMITS = (16384, 16384, 2048)
READ_INTEGER = "et_vk.select_as_symint.default"


class _Features(NamedTuple):
    # Of the operand that sets the type.
    dtypes: Sequence[str]
    # A function takes the call's arguments, and gives no tags for those that are not accepted.
    tags: _Tags | Callable[..., _Tags] = _ANY
    high_rank: bool = False
    resizes: bool = True
    operand: int = 0


def _reduction(x: Record, dims: Any, keepdim: bool, *_: Any) -> _Tags:
    rank = len(x.sizes)
    dims = [dim % max(rank, 1) for dim in ([dims] if isinstance(dims, int) else dims)]
    if dims == [rank - 1]:
        return _TEXTURES + _CONTIGUOUS_BUFFER if keepdim else _CONTIGUOUS_BUFFER
    if not keepdim or len(dims) not in (1, 2):
        return ()
    others = tuple(tag for i, tag in enumerate(_TEXTURES) if rank - 1 - i not in dims)
    return _TEXTURES if len(dims) == 1 else others[:1]


def _convolution(x: Record, weight: Record, *rest: Any) -> _Tags:
    *_, transposed, _, groups = rest
    if len(x.sizes) == 4:
        return _CHANNELS if x.sizes[0] == 1 else ()
    outputs, inputs, kernel = weight.sizes
    depthwise = groups == x.sizes[1] == outputs and inputs == 1
    return () if transposed else _HEIGHT if kernel == 1 or depthwise else _CHANNELS


def _index(x: Record, indices: Sequence[Any]) -> _Tags:
    # Any other dim is recent, and older runtimes would take it for the first.
    if len(indices) > 1 or len(indices[0].sizes) != 1:
        return ()
    return _CONTIGUOUS_BUFFER if len(x.sizes) > 1 else _ANY


def _grid_sampler(x: Record, grid: Record, *modes: int) -> _Tags:
    return _CHANNELS if modes == (0, 1, True) else ()


def _each(names: str, *features: Any, **more: Any) -> dict[str, _Features]:
    full = (f"aten.{x}" if "." in x else f"aten.{x}.default" for x in names.split())
    return dict.fromkeys(full, _Features(*features, **more))


_COMPARISONS = " ".join(f"{x}.Tensor {x}.Scalar" for x in ("eq", "lt", "le", "gt", "ge"))
_CAST, _CLONE = "dim_order_ops._to_dim_order_copy.default", "aten.clone.default"
_FEATURES = {
    **_each("abs cos exp gelu hardswish leaky_relu log10 neg relu round rsqrt", FLOATS),
    **_each("sigmoid sin sqrt tanh _softmax _log_softmax native_layer_norm embedding", FLOATS),
    **_each("clamp cat", _NUMBERS),
    **_each("add.Tensor sub.Tensor mul.Tensor div.Tensor minimum", _NUMBERS, high_rank=True),
    **_each(
        f"div.Tensor_mode pow.Tensor_Tensor ne.Scalar {_COMPARISONS}", _NUMBERS, high_rank=True
    ),
    **_each("pow.Tensor_Scalar", FLOATS, high_rank=True),
    **_each("bitwise_and.Tensor bitwise_or.Tensor bitwise_not", ["bool"], high_rank=True),
    **_each("mm bmm addmm linear", FLOATS, _CONTIGUOUS),
    **_each("sum.dim_IntList mean.dim amax amin argmax argmin", FLOATS, _reduction, True),
    **_each("avg_pool2d max_pool2d_with_indices", FLOATS, _CHANNELS),
    **_each("_native_batch_norm_legit_no_training", FLOATS, _CHANNELS),
    **_each("convolution", FLOATS, _convolution),
    **_each("permute_copy view_copy unsqueeze_copy gather", _ALL, high_rank=True),
    **_each("select_copy.int slice_copy.Tensor", _ALL, high_rank=True),
    **_each("expand_copy", _ALL, high_rank=True, resizes=False),
    **_each("unfold_copy", FLOATS, _BUFFERS, high_rank=True),
    **_each("flip index_select", _ALL, _CHANNELS, resizes=False),
    **_each("where.self", FLOATS, operand=-1),
    **_each("index.Tensor", _NUMBERS, _index),
    **_each("arange.start_step", _NUMBERS, resizes=False, operand=-1),
    **_each("full", _ALL, resizes=False, operand=-1),
    **_each("constant_pad_nd", _ALL),
    **_each("upsample_nearest2d.vec upsample_bilinear2d.vec", FLOATS, _CHANNELS, resizes=False),
    **_each("grid_sampler_2d", FLOATS, _grid_sampler),
    _CAST: _Features(_ALL, _BUFFERS, high_rank=True),
}


class _Lowering:
    def __init__(self, values: list[Record], calls: list[Record]) -> None:
        self.values, self.calls = values, calls

    def new(self, **fields: Any) -> int:
        self.values.append(Record(value=Record(**fields)))
        return len(self.values) - 1

    def read(self, index: int) -> Any:
        """A tensor's record, or else the plain value."""
        entry = self.values[index].value
        if entry.kind == "ValueList":
            return [self.read(i) for i in entry.value]
        return entry if entry.kind == "Tensor" else getattr(entry, "value", None)

    def _members(self, *indices: int) -> Iterator[int]:
        for index in indices:
            entry = self.values[index].value
            yield from entry.value if entry.kind == "ValueList" else [index]

    def tensors(self, *indices: int) -> list[int]:
        return [i for i in self._members(*indices) if self.values[i].value.kind == "Tensor"]

    def rewrite(self, outputs: Sequence[int]) -> None:
        makers = {call.args[-1]: call for call in self.calls}
        for call in self.calls:
            if call.name == "aten._to_copy.default":
                call.name = _CAST
            elif call.name in ("aten.mm.default", "aten.addmm.default"):
                self._fuse_transpose(call, makers)
        needed = set(outputs)
        for call in self.calls[::-1]:
            if needed.isdisjoint(self._members(call.args[-1])):
                self.calls.remove(call)
            else:
                needed.update(self._members(*call.args))

    def _fuse_transpose(self, call: Record, makers: dict[int, Record]) -> None:
        *bias, x, weight = call.args[:-3] if "addmm" in call.name else call.args[:-1]
        if (permute := makers.get(weight)) and permute.name == "aten.permute_copy.default":
            source = permute.args[0]
            # The pass takes any permutation for a transpose, and fails if the sizes then differ.
            fits = self.read(source).sizes[1] == self.read(x).sizes[1]
            expressible(fits, "the exporter fails on a product after a plain permutation")
            if (prepack := makers.get(source)) and prepack.name == PREPACK:
                source = prepack.args[0]
            if bias and (prepack := makers.get(bias[0])) and prepack.name == PREPACK:
                bias = prepack.args[:1]
            call.name = "aten.linear.default"
            call.args = [x, source, *(bias or [self.new(kind="Null")]), call.args[-1]]

    def allowed(self, call: Record, dynamic: bool) -> _Tags:
        """The tags that the call's tensors may share."""
        features = _FEATURES.get(call.name)
        expressible(features, f"the partitioner does not take {call.name}")
        assert features
        tags = features.tags
        tags = tags(*map(self.read, call.args[:-1])) if callable(tags) else tags
        typed = self.read(self.tensors(call.args[features.operand])[0])
        if any(len(self.read(i).sizes) > _TEXTURE_RANK for i in self.tensors(*call.args)):
            tags = _narrowed(tags, _BUFFERS, ()) if features.high_rank else ()
        stored = [self.read(i) for i in self.tensors(*call.args) if self.read(i).constant < 0]
        tags = tuple(tag for tag in tags if all(_fits(x.sizes, *tag) for x in stored))
        accepted = tags and typed.dtype in features.dtypes and (features.resizes or not dynamic)
        expressible(accepted, f"the partitioner does not take {call.name} with these arguments")
        if call.name in (_CAST, "aten.expand_copy.default"):
            x, y = self.read(call.args[0]), self.read(call.args[-1])
            expressible((x.dtype, x.sizes) != (y.dtype, y.sizes), "the exporter drops a plain copy")
        return tags

    def _wanted(self, index: int, tags: _Tags, allowed: dict[int, _Tags]) -> _Tags:
        """Narrowed to what the calls after a value want, the nearest first."""
        queue = [index]
        for value in queue:
            for call in (x for x in self.calls if id(x) in allowed and value in x.args[:-1]):
                apart = self._apart(call)
                if narrower := _narrowed(tags, apart.get(value, allowed[id(call)]), ()):
                    tags = narrower
                    queue += [] if value in apart else self.tensors(call.args[-1])
        return tags

    def _apart(self, call: Record) -> dict[int, _Tags]:
        """The operands that do not share the result's tag."""
        if call.name == "aten.grid_sampler_2d.default":
            return {call.args[1]: _CONTIGUOUS_BUFFER}
        weights = call.args[1:3] if call.name == "aten.convolution.default" else []
        return {i: _ANY for i in weights if i != call.args[0]}

    def _tag(self, index: int) -> tuple[str, str] | None:
        entry = self.read(index)
        return (entry.storage, entry.layout) if entry.storage else None

    def _as(self, index: int, tag: tuple[str, str], before: Record) -> int:
        """The value with that tag, by way of a clone if it has another."""
        entry = self.values[index].value
        if entry.kind == "ValueList":
            entry.value = [self._as(i, tag, before) for i in entry.value]
        elif entry.kind == "Tensor" and entry.constant < 0:
            if self._tag(index) not in (None, tag):
                source, index = index, self.new(**vars(entry))
                clone = Record(name=_CLONE, args=[source, self.new(kind="Null"), index])
                self.calls.insert([id(x) for x in self.calls].index(id(before)), clone)
            self.read(index).storage, self.read(index).layout = tag
        return index

    def tag(self, allowed: dict[int, _Tags]) -> None:
        for call in [x for x in self.calls if id(x) in allowed]:
            tags, apart = allowed[id(call)], self._apart(call)
            # Of a list, only the first tensor has a say.
            for index in (j for i in call.args[:-1] if i not in apart for j in self.tensors(i)[:1]):
                tags = self._wanted(index, tags, allowed)
                tags = _narrowed(tags, [self._tag(index)], tags)
            tags = self._wanted(self.tensors(call.args[-1])[0], tags, allowed)
            call.args = [self._as(i, apart.get(i, tags)[0], call) for i in call.args]


def _fits(sizes: Sequence[int], storage: str, packing: str) -> bool:
    if storage == "buffer":
        return True
    extents = Layout(tuple(sizes), PACKED_DIMS.index(packing), storage).extents
    return all(size <= most for size, most in zip(extents, _TEXTURE_LIMITS))


def _narrowed(tags: _Tags, others: Sequence[Any], otherwise: _Tags) -> _Tags:
    return tuple(x for x in tags if x in others) or otherwise


def check(node: Node, metas: Metas) -> None:
    """Refuse what the blob could hold, but the exporter would write in another way."""
    if isinstance(metas[node.output], Meta):
        wide = "int64" in (node.working_dtype(metas), node.attrs.get("dtype"))
        expressible(not wide, "int64 for anything but indices: the exporter narrows it")
    if node.op == "matmul":
        a, b = (len(metas[str(x)].shape) for x in node.inputs[:2])
        expressible(a == b, "the exporter reshapes operands of different ranks")


def lower(values: list[Record], calls: list[Record], outputs: Sequence[int], dynamic: bool) -> None:
    """Change a blob's values and calls to the exporter's, or raise UnsupportedError."""
    lowering = _Lowering(values, calls)
    lowering.rewrite(outputs)
    ops = [x for x in calls if x.name != PREPACK and lowering.tensors(x.args[-1])]
    lowering.tag({id(call): lowering.allowed(call, dynamic) for call in ops})
    for value in values:
        if value.value.kind == "Tensor" and value.value.dtype == "int64":
            value.value.dtype = "int32"

"""The description of one dispatch: its shader, its tensors and its parameters.

Shaders count dims from the end, so `.low.x` of an Index is the last dim (the width).
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from texeltwin.accelerated.kernels.params import FLOAT, TYPES, Type, float_bits
from texeltwin.accelerated.kernels.tensor import Literal, Tensor
from texeltwin.accelerated.vulkan.memory import Buffer, Resource
from texeltwin.reference.dtypes import FLOATS, Shape
from texeltwin.reference.interpreter import literal
from texeltwin.reference.layout import MAX_RANK, ceil_div
from texeltwin.shaders import VARIANT_MACROS

# The shaders get these numbers under the same names, in capitals.
STORAGE_CODES = {"absent": 0, "literal": 1, "buffer": 2, "texture_3d": 3, "texture_2d": 4}
_TUPLE_TYPES = {2: TYPES["ivec2"], 4: TYPES["ivec4"], MAX_RANK: TYPES["Index"]}


def index(values: Sequence[int], fill: int = 0) -> Shape:
    """Per-dim values in PyTorch order, as a shader's Index."""
    return (*values[::-1], *(fill,) * (MAX_RANK - len(values)))


class Choice(NamedTuple):
    """A parameter that picks one of several shader functions."""

    name: str
    options: tuple[str, ...]


class Access(NamedTuple):
    """How a kernel reads or writes a tensor, which it does four elements (lanes) at a time."""

    tensor: Tensor
    # The distance between the addresses of two neighbouring lanes.
    lane_stride: int = 0
    # Whether the four are always one texel, or one aligned vector of a buffer.
    aligned: bool = False
    # Whether a store fills a texel's unused lanes with poison, in place of zero.
    poisons_padding: bool = False

    def words(self) -> list[int]:
        x, value = self.tensor, (0, 0)
        if isinstance(x.resource, Literal) and (number := x.resource.value) is not None:
            bits = float_bits(number) if x.dtype in FLOATS else int(literal(number, x.dtype))
            value = ((bits + 2**31) % 2**32 - 2**31, bits >> 32)
        return TYPES["Access"].pack(
            strides=index(x.strides),
            shifts=x.fields[0],
            masks=x.fields[1],
            storage=[STORAGE_CODES[x.resource.storage]],
            offset=[x.offset],
            lane_stride=[self.lane_stride],
            aligned=[self.aligned],
            poisons_padding=[self.poisons_padding],
            last=[x.last],
            literal=value,
        )


class Space(NamedTuple):
    """A box of indices, numbered from 0 to `total` - 1. A shader finds one with `locate`."""

    divisors: Shape
    counts: Shape
    total: int

    def words(self) -> list[int]:
        return TYPES["Space"].pack(divisors=self.divisors, counts=self.counts, total=[self.total])


def _start_bits(x: Tensor, dim: int, other_strides: Iterable[int]) -> int:
    """A low bit that is clear here is clear in the first address of every line along `dim`."""
    bits = x.offset
    for stride in other_strides:
        bits |= stride
    for other, (size, stride) in enumerate(zip(x.sizes, x.strides), -len(x.sizes)):
        if size > 1 and other != dim:
            bits |= stride
    return bits


def lanes(x: Tensor, dim: int, *other_strides: int) -> Access:
    """Access with the lanes along `dim`, from the end. The kernel adds `other_strides` itself."""
    # In a dim of size 1 only the first lane exists, so any stride will do.
    stride = 1 if -dim > len(x.sizes) or x.sizes[dim] == 1 else x.strides[dim]
    return Access(x, stride, stride == 1 and _start_bits(x, dim, other_strides) & 3 == 0)


def in_eights(x: Tensor, dim: int) -> bool:
    """Whether `x` is an fp16 buffer that can be loaded eight elements at a time along `dim`."""
    return (
        x.dtype == "float16"
        and isinstance(x.resource, Buffer)
        and x.strides[dim] == 1
        and _start_bits(x, dim, [x.sizes[dim]]) & 7 == 0
    )


def space(sizes: Shape, order: Sequence[int], lane_dim: int | None = None) -> Space:
    """All the indices of these sizes, in dim order `order`, and in fours along `lane_dim`."""
    counts, divisors, total = list(sizes), [1] * len(sizes), 1
    if lane_dim is not None and -lane_dim <= len(sizes):
        counts[lane_dim] = ceil_div(counts[lane_dim], 4)
    for dim in reversed(order):
        if counts[dim] > 1:
            divisors[dim] = total or 1
        total *= counts[dim]
    return Space(index(divisors, 1), index([count or 1 for count in counts], 1), total)


_UNITS = [tuple(int(axis == i) for i in range(MAX_RANK)) for axis in range(MAX_RANK + 1)]


def unit(dim: int) -> Shape:
    """The Index that is 1 at `dim`, counted from the end.

    A texture's lanes may lie just beyond its rank. Beyond the last dim of all, that Index is 0.
    """
    return _UNITS[-1 - dim]


def type_of(value: Any) -> Type:
    """The GLSL type of a parameter."""
    if isinstance(value, Access | Space):
        return TYPES[type(value).__name__]
    if type(value) is tuple:
        return _TUPLE_TYPES[len(value)]
    return FLOAT if isinstance(value, float) else TYPES["int"]


def words_of(values: Iterable[Any]) -> list[int]:
    """The contents of a uniform block with these members, laid out as `params.std140` says."""
    words: list[int] = []
    for value in values:
        if isinstance(value, int):
            words.append(value)
        elif isinstance(value, float):
            words.append(float_bits(value))
        elif isinstance(value, Choice):
            words.append(value.options.index(value.name))
        else:
            own = value if type(value) is tuple else value.words()
            words += [0] * (-len(words) % min(len(own), 4))
            words += own
    return words


class Dispatch(NamedTuple):
    # The memory of each access: None for a literal.
    resources: tuple[Resource | None, ...]
    shader: str
    workgroups: int
    # By their names in the shader. The first is the output, `y`.
    accesses: Mapping[str, Access]
    # Integers, floats, Choices, Spaces, and tuples of integers: ivec2, ivec4 or Index by length.
    params: Mapping[str, Any]
    # The contents of its uniform block.
    words: list[int]
    # Preprocessor macros, for what must be known when the shader is compiled.
    defines: tuple[tuple[str, int | str], ...]
    # Identifies it from one shape to the next. Dispatches of one site share a specialized kernel.
    site: Hashable
    specialized: bool
    # Where the shader reports bad data, if it can meet any.
    status: Buffer | None = None

    def on(self, resources: tuple[Resource | None, ...]) -> "Dispatch":
        """The same work on other memory, of the same storages and sizes."""
        return Dispatch(resources, *self[1:])

    @property
    def block(self) -> dict[str, Any]:
        """The members of its uniform block, by their names in the shader."""
        return {f"{name}_access": x for name, x in self.accesses.items()} | dict(self.params)

    @property
    def label(self) -> str:
        """The shader's file, with its variant and the functions that it was told to use."""
        chosen = [x.name for x in self.params.values() if type(x) is Choice and x.name != "none"]
        chosen += [name.lower() for name, x in self.defines if x and name in VARIANT_MACROS]
        return f"{self.shader}.comp" + (f" ({', '.join(chosen)})" if chosen else "")

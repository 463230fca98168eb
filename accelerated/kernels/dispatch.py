"""One shader run: its tensors, and its parameters as 32-bit words.

Shaders count dims from the end, so `.low.x` of an Index is the last dim (the width).
"""

from array import array
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from texeltwin.accelerated.kernels.tensor import Literal, Tensor
from texeltwin.accelerated.vulkan.memory import Buffer, Resource
from texeltwin.reference.dtypes import FLOATS, Shape
from texeltwin.reference.interpreter import literal
from texeltwin.reference.layout import MAX_RANK, ceil_div, round_up
from texeltwin.shaders import VARIANT_MACROS

# The shaders get these numbers under the same names, in capitals.
STORAGE_CODES = {"absent": 0, "literal": 1, "buffer": 2, "texture_3d": 3, "texture_2d": 4}
_ZEROS = (0,) * MAX_RANK
# Of the shaders' Access struct: how many words it has, and which of them hold a literal.
ACCESS_WORDS, LITERAL_WORDS = 24, (20, 21)


def index(values: Sequence[int], fill: int = 0) -> Shape:
    """Per-dim values in PyTorch order, as a shader's Index."""
    return (*values[::-1], *(fill,) * (MAX_RANK - len(values)))


def float_bits(value: float) -> int:
    """Past the range of fp32, those of an infinity."""
    return array("i", array("f", [value]).tobytes())[0]


class Choice(NamedTuple):
    """A parameter that picks one of several shader functions."""

    name: str
    options: tuple[str, ...]


class Access(NamedTuple):
    """A tensor as a kernel reads or writes it: four elements at a time, `step` addresses apart."""

    tensor: Tensor
    step: int = 0
    # Each such four are one texel, or one aligned vector of a buffer.
    aligned: bool = False
    # For a texture's unused lanes: 0, or 1 to poison them.
    padding: int = 0

    def words(self) -> Shape:
        """In the order of the shaders' Access struct."""
        x = self.tensor
        value = (0, 0)
        if isinstance(x.resource, Literal) and (number := x.resource.value) is not None:
            whole = float_bits(number) if x.dtype in FLOATS else int(literal(number, x.dtype))
            value = ((whole + 2**31) % 2**32 - 2**31, whole >> 32)
        return (
            *x.strides[::-1],
            *_ZEROS[len(x.strides) :],
            *(*x.fields[0], STORAGE_CODES[x.resource.storage]),
            *(*x.fields[1], x.offset),
            *(self.step, self.aligned, self.padding, x.last),
            *(*value, 0, 0),
        )


def _start_bits(x: Tensor, dim: int, jumps: Iterable[int]) -> int:
    """A low bit that is clear here is clear in the address of every run's start along `dim`."""
    bits = x.offset
    for stride in jumps:
        bits |= stride
    for other, (size, stride) in enumerate(zip(x.sizes, x.strides), -len(x.sizes)):
        if size > 1 and other != dim:
            bits |= stride
    return bits


def lanes(x: Tensor, dim: int, *jumps: int) -> Access:
    """Access along `dim`, counted from the end. `jumps` are strides that the kernel adds itself."""
    # In a dim of size 1 only the first lane exists, so any step will do.
    step = 1 if -dim > len(x.sizes) or x.sizes[dim] == 1 else x.strides[dim]
    return Access(x, step, step == 1 and _start_bits(x, dim, jumps) & 3 == 0)


def in_eights(x: Tensor, dim: int) -> bool:
    """Whether it is an fp16 buffer of whole, aligned runs of eight along `dim`, from the end."""
    return (
        x.dtype == "float16"
        and isinstance(x.resource, Buffer)
        and x.strides[dim] == 1
        and _start_bits(x, dim, [x.sizes[dim]]) & 7 == 0
    )


def space(sizes: Shape, order: Sequence[int], lane_dim: int | None = None) -> Shape:
    """A shader's Space: these sizes, counted through in `order` and in fours along `lane_dim`."""
    counts, divisors, total = list(sizes), [1] * len(sizes), 1
    if lane_dim is not None and -lane_dim <= len(sizes):
        counts[lane_dim] = ceil_div(counts[lane_dim], 4)
    for dim in reversed(order):
        if counts[dim] > 1:
            divisors[dim] = total or 1
        total *= counts[dim]
    return (*index(divisors, 1), *index([count or 1 for count in counts], 1), 0, 0, 0, total)


_UNITS = [tuple(int(axis == i) for i in range(MAX_RANK)) for axis in range(MAX_RANK + 1)]


def unit(dim: int) -> Shape:
    """The Index that is 1 at `dim`, counted from the end.

    A texture's lanes may lie just beyond its rank. Beyond the last dim of all, that Index is 0.
    """
    return _UNITS[-1 - dim]


def spans(accesses: int, params: Mapping[str, Any]) -> Iterator[range]:
    """Which words each access has, and then each parameter. They lie where std140 puts them."""
    end = accesses * ACCESS_WORDS
    yield from (range(start, start + ACCESS_WORDS) for start in range(0, end, ACCESS_WORDS))
    for value in params.values():
        length = len(value) if type(value) is tuple else 1
        start = round_up(end, min(length, 4))
        yield range(start, end := start + length)


def words_of(accesses: Iterable[Access], params: Mapping[str, Any]) -> list[int]:
    words: list[int] = []
    for access in accesses:
        words += access.words()
    for value in params.values():
        if isinstance(value, int):
            words.append(value)
        elif isinstance(value, float):
            words.append(float_bits(value))
        elif isinstance(value, Choice):
            words.append(value.options.index(value.name))
        else:
            words += _ZEROS[: -len(words) % min(len(value), 4)]
            words += value
    return words


class Dispatch(NamedTuple):
    # The memory of each access: None for a literal.
    resources: tuple[Resource | None, ...]
    shader: str
    workgroups: int
    # By their names in the shader. The first is the output, `y`.
    accesses: Mapping[str, Access]
    # Integers, floats, Choices, and tuples of integers: ivec2, ivec4, Index or Space by length.
    params: Mapping[str, Any]
    # The accesses and then the parameters, as the shader reads them.
    words: list[int]
    # Preprocessor macros, for what must be known when the shader is compiled.
    defines: tuple[tuple[str, int | str], ...]
    # The same at every shape, so that what varies in it can be learnt.
    site: Hashable
    specialized: bool
    # Where the shader reports bad data, if it can meet any.
    status: Buffer | None = None

    def on(self, resources: tuple[Resource | None, ...]) -> "Dispatch":
        """The same work on other memory, of the same storages and sizes."""
        return Dispatch(resources, *self[1:])

    @property
    def label(self) -> str:
        """The shader's file, with its variant and the functions that it was told to use."""
        chosen = [x.name for x in self.params.values() if type(x) is Choice and x.name != "none"]
        chosen += [name.lower() for name, x in self.defines if x and name in VARIANT_MACROS]
        return f"{self.shader}.comp" + (f" ({', '.join(chosen)})" if chosen else "")

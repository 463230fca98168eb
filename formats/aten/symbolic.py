"""Integers that the host computes: sizes, arithmetic on them, and elements of inputs."""

import math

from texeltwin.formats.aten.movement import reshape, select
from texeltwin.formats.aten.promotion import wide
from texeltwin.formats.aten.registry import exact, rule
from texeltwin.formats.builder import Operand, Size, Tensor
from texeltwin.reference.dtypes import INTEGERS
from texeltwin.reference.errors import UnsupportedError

_MAX_DENOMINATOR = 2**10


@rule("sym_size.int")
@exact("sym_size.int")
def size(x: Tensor, dim: int) -> Size:
    return x.size(dim)


@rule("sym_numel")
def numel(x: Tensor) -> Size:
    return math.prod(x.sizes)


def scaled(size: Size, factor: float) -> Size:
    """floor(size * factor), rounded at every size as PyTorch's float64 product is."""
    if isinstance(size, int):
        return math.floor(size * factor)
    numerator, denominator = float(factor).as_integer_ratio()
    if denominator <= _MAX_DENOMINATOR:  # The product is exact, and these ops can be written out.
        return size * numerator // denominator
    return size.builder.integer_formula(f"floor({size.name} * {factor!r})")


@rule("item", "_local_scalar_dense")
def item(x: Tensor, low: int = -(2**63), high: int = 2**63 - 1, example: int = 0) -> Operand:
    """The one element of `x`. Shapes that depend on it are largest when it is `example`.

    Only an input is on the host before the graph runs. Any other element stays a tensor of rank 0,
    which serves in arithmetic but not as a size.
    """
    if x.data is not None:
        number: bool | int | float = x.data.item()
        return number
    source = x.builder.element_of_input(x) if x.dtype in INTEGERS else None
    if source is None:
        return reshape(x, ()).to(wide(x.dtype))
    return x.builder.integer(
        "item", source[0], index=source[1], low=low, high=high, example=example
    )


@exact("et_vk.select_as_symint.default")
def select_as_symint(
    x: Tensor, dim: int, index: int, low: int = -(2**31), high: int = 2**31 - 1, example: int = 0
) -> Size:
    """The last three parameters are not in the schema: a reader may pass them for `item`."""
    element = select(x, dim, index) if x.rank else x
    while element.rank:
        element = select(element, 0, 0)
    result = item(element, low, high, example)
    if isinstance(result, Tensor | float):
        raise UnsupportedError("an integer can be read only from an integer input")
    return result

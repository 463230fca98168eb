"""Integers that the host computes: sizes, arithmetic on them, and elements of inputs."""

import functools
import math
from fractions import Fraction

import numpy as np

from texeltwin.formats.aten.movement import product, reshape, select
from texeltwin.formats.aten.promotion import wide
from texeltwin.formats.aten.registry import exact, rule
from texeltwin.formats.builder import Builder, Operand, Size, Tensor
from texeltwin.reference.dtypes import INTEGERS
from texeltwin.reference.errors import UnsupportedError

# Scaling is tried at every size up to the bound.
_MAX_SCALED = 2**24


@rule("sym_size.int")
@exact("sym_size.int")
def size(x: Tensor, dim: int) -> Size:
    return x.size(dim)


@rule("sym_numel")
def numel(x: Tensor) -> Size:
    return product(x.sizes)


def _arithmetic(b: Builder, left: Size, right: Size, *, op: str) -> Size:
    return b.integer(op, left, right)


for _op in ("add", "sub", "mul", "floordiv", "mod"):
    exact(_op)(functools.partial(_arithmetic, op=f"sym_{_op}"))
for _op in ("sym_min", "sym_max"):
    exact(_op)(functools.partial(_arithmetic, op=_op))


def scaled(size: Size, factor: float) -> Size:
    """floor(size * factor), rounded at every size as PyTorch's float64 product is."""
    if isinstance(size, int):
        return math.floor(size * factor)
    if size.bound > _MAX_SCALED:
        raise UnsupportedError(f"a dynamic size is scaled only up to a bound of {_MAX_SCALED}")
    sizes = np.arange(size.bound + 1)
    ratio = Fraction(factor).limit_denominator(2**16)
    if (sizes * ratio.numerator // ratio.denominator != np.floor(sizes * factor)).any():
        raise UnsupportedError(f"a dynamic size times {factor} does not round as a fraction does")
    return size * ratio.numerator // ratio.denominator


@rule("item", "_local_scalar_dense")
def item(x: Tensor, low: int = -(2**63), high: int = 2**63 - 1, example: int = 0) -> Operand:
    """The one element of `x`. Shapes that depend on it have their upper bound at `example`.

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
    """The last three are not in the schema: a reader passes them if it knows better."""
    element = select(x, dim, index) if x.rank else x
    while element.rank:
        element = select(element, 0, 0)
    result = item(element, low, high, example)
    if isinstance(result, Tensor | float):
        raise UnsupportedError("an integer can be read only from an integer input")
    return result

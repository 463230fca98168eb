"""Ops of our own, into which formats/torch/writes.py rewrites a write in place."""

import math

from texeltwin.formats.aten.movement import diagonal, flatten, reshape_as
from texeltwin.formats.aten.registry import exact, rule
from texeltwin.formats.builder import Tensor, positions


@exact("stored_like")
def stored_like(x: Tensor, target: Tensor) -> Tensor:
    return x.to(target.dtype)


@exact("element_numbers")
def element_numbers(x: Tensor) -> Tensor:
    return reshape_as(positions(x.builder, math.prod(x.sizes)), x)


@exact("put_elements")
def put_elements(x: Tensor, numbers: Tensor, values: Tensor) -> Tensor:
    return reshape_as(flatten(x).op("scatter", flatten(numbers), flatten(values), dim=0), x)


@rule("diagonal_scatter")
def diagonal_scatter(
    x: Tensor, source: Tensor, offset: int = 0, first: int = 0, second: int = 1
) -> Tensor:
    return put_elements(x, diagonal(element_numbers(x), offset, first, second), source.to(x.dtype))

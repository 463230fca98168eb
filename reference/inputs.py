"""A graph's inputs with their ranges of sizes, and the checks on a caller's arguments."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from texeltwin.reference.dtypes import Array, Shape, dtype_of, narrow
from texeltwin.reference.errors import Error
from texeltwin.reference.op import Meta


@dataclass(frozen=True)
class Dim:
    """A size from `low` to `high` that is `scale * symbol + offset`.

    Dims with the same symbol must agree on its value. An empty symbol is shared with no other.
    """

    low: int
    high: int
    symbol: str = ""
    scale: int = 1
    offset: int = 0


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    dims: tuple[int | Dim, ...]

    @cached_property
    def shape(self) -> Shape:
        """The largest shape that the input may have."""
        return tuple(dim.high if isinstance(dim, Dim) else dim for dim in self.dims)


@dataclass(frozen=True)
class IntInput:
    """A symbolic integer that the caller passes."""

    name: str
    low: int
    high: int


def smaller_sizes(inputs: Sequence[Input | IntInput]) -> list[tuple[Shape | int, ...]]:
    """A few sets of input sizes below the largest: just under, halfway down, and the least."""

    def lower(dim: int | Dim | IntInput, steps: Callable[[int], int]) -> int:
        if isinstance(dim, int):
            return dim
        scale = dim.scale if isinstance(dim, Dim) else 1
        room = (dim.high - max(dim.low, min(dim.high, 1))) // scale
        return dim.high - scale * min(steps(room), room)

    def sizes(steps: Callable[[int], int]) -> tuple[Shape | int, ...]:
        return tuple(
            lower(x, steps) if isinstance(x, IntInput) else tuple(lower(d, steps) for d in x.dims)
            for x in inputs
        )

    found = [sizes(lambda _: 1), sizes(lambda room: room // 2), sizes(lambda room: room)]
    return [x for x in dict.fromkeys(found) if x != sizes(lambda _: 0)]


def _check_count(inputs: Sequence[Input | IntInput], given: Sequence[object]) -> None:
    if len(given) != len(inputs):
        names = ", ".join(x.name for x in inputs)
        raise Error(f"expected {len(inputs)} inputs ({names}), but got {len(given)}")


def check_sizes(inputs: Sequence[Input | IntInput], given: Sequence[Shape | int]) -> dict[str, Any]:
    """Each input's Meta or integer. Raises unless all are in range, and shared symbols agree."""
    _check_count(inputs, given)
    metas: dict[str, Any] = {}
    symbols: dict[str, tuple[int, str]] = {}
    for x, sizes in zip(inputs, given):
        if isinstance(x, IntInput):
            metas[x.name] = value = _as_integer(x, sizes)
            if not x.low <= value <= x.high:
                raise Error(
                    f"input {x.name!r} is {value}, outside its range of {x.low} to {x.high}"
                )
            continue
        if not isinstance(sizes, tuple) or len(sizes) != len(x.dims):
            raise Error(f"input {x.name!r} must have rank {len(x.dims)}, but has shape {sizes}")
        for axis, (size, dim) in enumerate(zip(sizes, x.dims)):
            if problem := _size_problem(size, dim, f"dim {axis} of {x.name!r}", symbols):
                raise Error(f"input {x.name!r} has shape {sizes}, but dim {axis} must {problem}")
        metas[x.name] = Meta(sizes, x.dtype)
    return metas


def _size_problem(
    size: int, dim: int | Dim, place: str, symbols: dict[str, tuple[int, str]]
) -> str:
    if not isinstance(dim, Dim):
        return "" if size == dim else f"be {dim}"
    if not dim.low <= size <= dim.high:
        return f"be from {dim.low} to its bound of {dim.high}"
    root, rest = divmod(size - dim.offset, dim.scale)
    if rest:
        return f"be {dim.offset} more than a multiple of {dim.scale}"
    first, where = symbols.setdefault(dim.symbol or place, (root, place))
    return "" if root == first else f"be {first * dim.scale + dim.offset}, to match {where}"


def _as_integer(x: IntInput, given: Any) -> int:
    try:
        return operator.index(given.item() if hasattr(given, "item") else given)
    except (TypeError, ValueError, RuntimeError):
        raise Error(f"input {x.name!r} must be one integer, not {given!r}") from None


def _as_array(x: Input, given: Any, replaced: Sequence[str]) -> Array:
    if type(given) is np.ndarray and given.dtype == x.dtype:
        return given
    is_tensor = hasattr(given, "detach")  # A PyTorch tensor, without importing PyTorch.
    if not (is_tensor or isinstance(given, np.ndarray | np.generic)):
        raise Error(f"input {x.name!r} must be an array or a tensor, not {type(given).__name__}")
    dtype = str(given.dtype).removeprefix("torch.") if is_tensor else dtype_of(given)
    if dtype != x.dtype and not (dtype in replaced and x.dtype == "float32"):
        raise Error(f"input {x.name!r} must be {x.dtype}, but is {dtype}")
    if is_tensor:
        given = (given.float() if dtype == "bfloat16" else given).numpy(force=True)
    return narrow(given, x.dtype)


def as_arguments(
    inputs: Sequence[Input | IntInput], given: Sequence[Any], replaced: Sequence[str] = ()
) -> list[Array | int]:
    """A caller's values as arrays and integers. A dtype in `replaced` is accepted for float32."""
    _check_count(inputs, given)
    return [
        _as_integer(x, value) if isinstance(x, IntInput) else _as_array(x, value, replaced)
        for x, value in zip(inputs, given)
    ]

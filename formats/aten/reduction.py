"""Sums, extremes and their positions."""

from texeltwin.formats.aten.movement import flatten, reshape, unsqueeze
from texeltwin.formats.aten.promotion import wide
from texeltwin.formats.aten.registry import Ints, rule
from texeltwin.formats.builder import Tensor
from texeltwin.reference.dtypes import FLOATS, Scalar


def _dims(x: Tensor, dims: Ints | int | None) -> list[int]:
    """The dims to reduce, counted from the front. For most ops, none at all means every dim."""
    chosen = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(map(x.dim, chosen)) if x.rank else []


def along(op: str, x: Tensor, dim: int, **attrs: object) -> Tensor:
    """Add an op along one dim. PyTorch allows that even for a tensor of rank 0."""
    if x.rank:
        return x.op(op, dim=x.dim(dim), **attrs)
    return reshape(unsqueeze(x, 0).op(op, dim=x.dim(dim), **attrs), ())


def _summable(x: Tensor, dtype: str | None) -> Tensor:
    x = x.to(dtype or (x.dtype if x.dtype in FLOATS else "int64"))
    return x.to("int32") if x.dtype == "bool" else x


@rule("sum.dim_IntList")
@rule("sum", dims=None, keepdim=False)
def total(
    x: Tensor, dims: Ints | None = None, keepdim: bool = False, dtype: str | None = None
) -> Tensor:
    return _summable(x, dtype).op("sum", dims=_dims(x, dims), keepdim=keepdim).to(dtype)


@rule("cumsum")
def cumsum(x: Tensor, dim: int, dtype: str | None = None) -> Tensor:
    return along("cumsum", _summable(x, dtype), dim).to(dtype)


@rule("mean.dim")
@rule("mean", dims=None, keepdim=False)
def mean(
    x: Tensor, dims: Ints | None = None, keepdim: bool = False, dtype: str | None = None
) -> Tensor:
    return x.to(dtype).op("mean", dims=_dims(x, dims), keepdim=keepdim)


@rule("var.correction", "var.dim")
def var(
    x: Tensor, dims: Ints | None = None, correction: Scalar = 1, keepdim: bool = False
) -> Tensor:
    """The `dim` overloads have `unbiased` in place of the correction, where True stands for 1."""
    correction = int(correction) if isinstance(correction, bool) else correction
    return x.op("var", dims=_dims(x, dims), keepdim=keepdim, correction=correction)


@rule("std.correction", "std.dim")
def std(
    x: Tensor, dims: Ints | None = None, correction: Scalar = 1, keepdim: bool = False
) -> Tensor:
    return var(x.to(wide(x.dtype)), dims, correction, keepdim).op("sqrt").to(x.dtype)


@rule("var_mean.correction")
def var_mean(
    x: Tensor, dims: Ints | None = None, correction: Scalar = 1, keepdim: bool = False
) -> list[Tensor]:
    return [var(x, dims, correction, keepdim), mean(x, dims, keepdim)]


@rule("max", "amax", op="amax")
@rule("min", "amin", op="amin")
def extreme(x: Tensor, dims: Ints | None = None, keepdim: bool = False, *, op: str) -> Tensor:
    return x.op(op, dims=_dims(x, dims), keepdim=keepdim)


@rule("argmax", op="argmax")
@rule("argmin", op="argmin")
def position(x: Tensor, dim: int | None = None, keepdim: bool = False, *, op: str) -> Tensor:
    x = x.to("uint8") if x.dtype == "bool" else x
    if dim is not None:
        return along(op, x, dim, keepdim=keepdim)
    return reshape(along(op, flatten(x), 0, keepdim=False), [1] * x.rank if keepdim else [])


@rule("max.dim", op="max")
@rule("min.dim", op="min")
def _with_position(x: Tensor, dim: int, keepdim: bool = False, *, op: str) -> list[Tensor]:
    return [extreme(x, [dim], keepdim, op=f"a{op}"), position(x, dim, keepdim, op=f"arg{op}")]


def _count_true(x: Tensor, dims: Ints | None, keepdim: bool) -> Tensor:
    """Count by a sum, as a maximum of no elements is an error. Empty `dims` reduce nothing."""
    chosen = [] if dims in ([], ()) else _dims(x, dims)
    return x.to("int32").op("sum", dims=chosen, keepdim=keepdim)


@rule("any", "any.dim", "any.dims")
def any_true(x: Tensor, dims: Ints | None = None, keepdim: bool = False) -> Tensor:
    result = _count_true(x.to("bool"), dims, keepdim).op("ne", 0)
    return result.to("uint8") if x.dtype == "uint8" else result


@rule("all", "all.dim", "all.dims")
def all_true(x: Tensor, dims: Ints | None = None, keepdim: bool = False) -> Tensor:
    result = _count_true(x.op("eq", 0), dims, keepdim).op("eq", 0)
    return result.to("uint8") if x.dtype == "uint8" else result

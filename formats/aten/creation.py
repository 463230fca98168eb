"""Tensors made from numbers. An `empty` one holds zeros, so that both twins agree on it."""

from texeltwin.formats.aten.movement import expand, expand_as
from texeltwin.formats.aten.promotion import checked, default_dtype, result_type
from texeltwin.formats.aten.registry import Sizes, rule
from texeltwin.formats.builder import Builder, Operand, Symbol, Tensor
from texeltwin.reference.dtypes import FLOATS, Scalar


@rule("full")
def full(b: Builder, shape: Sizes, value: Operand, dtype: str | None = None) -> Tensor:
    dtype = dtype or default_dtype(value)
    if isinstance(value, Tensor):
        return expand(value.to(dtype), shape)
    return b.op("full", checked(value, dtype), shape=shape, dtype=dtype)


@rule("full_like", "fill.Scalar")
def full_like(x: Tensor, value: Operand, dtype: str | None = None) -> Tensor:
    return full(x.builder, x.sizes, value, dtype or x.dtype)


@rule("fill.Tensor")
def fill(x: Tensor, value: Tensor) -> Tensor:
    return expand_as(value.to(x.dtype), x)


@rule("zero")
def zero(x: Tensor) -> Tensor:
    return full_like(x, 0)


@rule("new_full")
def new_full(x: Tensor, shape: Sizes, value: Operand, dtype: str | None = None) -> Tensor:
    return full(x.builder, shape, value, dtype or x.dtype)


@rule("scalar_tensor")
def scalar_tensor(b: Builder, value: Operand, dtype: str | None = None) -> Tensor:
    return full(b, (), value, dtype or "float32")


def _filled_with(value: float, name: str, overload: str = "default") -> None:
    @rule(f"{name}.{overload}")
    def plain(b: Builder, shape: Sizes, dtype: str | None = None) -> Tensor:
        return full(b, shape, value, dtype)

    @rule(f"{name}_like")
    def like(x: Tensor, dtype: str | None = None) -> Tensor:
        return full_like(x, value, dtype)

    @rule(f"new_{name}")
    def new(x: Tensor, shape: Sizes, dtype: str | None = None) -> Tensor:
        return new_full(x, shape, value, dtype)


_filled_with(0.0, "zeros")
_filled_with(1.0, "ones")
_filled_with(0.0, "empty", "memory_format")


@rule("empty_strided", "empty_permuted")
def empty_strided(b: Builder, shape: Sizes, _: Sizes, dtype: str | None = None) -> Tensor:
    return full(b, shape, 0.0, dtype)


@rule("new_empty_strided")
def new_empty_strided(x: Tensor, shape: Sizes, _: Sizes, dtype: str | None = None) -> Tensor:
    return new_full(x, shape, 0.0, dtype)


Number = Symbol | Scalar


@rule("arange.start_step")
def arange(
    b: Builder, start: Number, end: Number, step: Number = 1, dtype: str | None = None
) -> Tensor:
    dtype = dtype or result_type(start, end, step, 0)
    if dtype == "int64":  # PyTorch truncates the three first, but only for this dtype.
        start, end, step = (int(x) if isinstance(x, float) else x for x in (start, end, step))
    if dtype not in FLOATS and any(isinstance(x, float) for x in (start, end, step)):
        (count,) = b.op("arange", start=start, end=end, step=step, dtype="float32").sizes
        start, step = (int(x) if isinstance(x, float) else x for x in (start, step))
        return arange(b, 0, count, 1, dtype).op("mul", step).op("add", start)
    return b.op("arange", start=start, end=end, step=step, dtype=dtype)


@rule("arange.start")
def arange_from(b: Builder, start: Number, end: Number, dtype: str | None = None) -> Tensor:
    return arange(b, start, end, 1, dtype)


@rule("arange")
def arange_to(b: Builder, end: Number, dtype: str | None = None) -> Tensor:
    return arange(b, 0, end, 1, dtype)

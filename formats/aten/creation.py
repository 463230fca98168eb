"""Tensors made from numbers. An `empty` one holds zeros, so that both twins agree on it."""

from texeltwin.formats.aten.movement import expand
from texeltwin.formats.aten.promotion import checked, default_dtype, result_type
from texeltwin.formats.aten.registry import Sizes, rule
from texeltwin.formats.builder import Builder, Operand, Symbol, Tensor
from texeltwin.reference.dtypes import FLOATS, Scalar


@rule("full")
@rule("zeros", "empty.memory_format", value=0.0)
@rule("ones", value=1.0)
def full(b: Builder, shape: Sizes, value: Operand, dtype: str | None = None) -> Tensor:
    dtype = dtype or default_dtype(value)
    if isinstance(value, Tensor):
        return expand(value.to(dtype), shape)
    return b.op("full", checked(value, dtype), shape=shape, dtype=dtype)


@rule("full_like", "fill.Scalar", "fill.Tensor")
@rule("zeros_like", "empty_like", "zero", value=0.0)
@rule("ones_like", value=1.0)
def full_like(x: Tensor, value: Operand, dtype: str | None = None) -> Tensor:
    return full(x.builder, x.sizes, value, dtype or x.dtype)


@rule("new_full")
@rule("new_zeros", "new_empty", value=0.0)
@rule("new_ones", value=1.0)
def new_full(x: Tensor, shape: Sizes, value: Operand, dtype: str | None = None) -> Tensor:
    return full(x.builder, shape, value, dtype or x.dtype)


@rule("scalar_tensor")
def scalar_tensor(b: Builder, value: Operand, dtype: str | None = None) -> Tensor:
    return full(b, (), value, dtype or "float32")


@rule("empty_strided", "empty_permuted")
def empty_strided(b: Builder, shape: Sizes, _: Sizes, dtype: str | None = None) -> Tensor:
    return full(b, shape, 0.0, dtype)


@rule("new_empty_strided")
def new_empty_strided(x: Tensor, shape: Sizes, _: Sizes, dtype: str | None = None) -> Tensor:
    return new_full(x, shape, 0.0, dtype)


Number = Symbol | Scalar


@rule("arange.start_step")
@rule("arange.start", step=1)
@rule("arange", start=0, step=1)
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

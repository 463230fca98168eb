"""PyTorch's type promotion, spelled out as casts."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from texeltwin.formats.builder import Builder, Operand, Symbol, Tensor, scalar
from texeltwin.reference.dtypes import FLOATS, INTEGERS, narrow
from texeltwin.reference.errors import require
from texeltwin.reference.ops import OPS


def _category(dtype: str) -> int:
    """Floats rank above integers, and integers above bool."""
    return 2 if dtype in FLOATS else int(dtype != "bool")


def promote(a: str, b: str) -> str:
    if _category(a) != _category(b):
        return max(a, b, key=_category)
    return np.promote_types(a, b).name


def default_dtype(x: Operand) -> str:
    if isinstance(x, Tensor):
        return x.dtype
    return "bool" if isinstance(x, bool) else "float32" if isinstance(x, float) else "int64"


def result_type(*operands: Operand) -> str:
    """The promoted dtype. Tensors of rank 0, then numbers, count only if of a higher category."""
    tiers: list[list[str]] = [[], [], []]
    for x in operands:
        tiers[int(x.rank == 0) if isinstance(x, Tensor) else 2].append(default_dtype(x))
    return max((functools.reduce(promote, tier) for tier in tiers if tier), key=_category)


def floating(dtype: str) -> str:
    return dtype if dtype in FLOATS else "float32"


def wide(dtype: str) -> str:
    """The dtype in which to compute a formula of several ops, so that fp16 rounds only once."""
    return "float32" if dtype in FLOATS else dtype


def convert(x: Operand, dtype: str) -> Operand:
    """Cast an operand. A number wraps or rounds to the dtype, as in PyTorch's arithmetic."""
    if isinstance(x, Tensor):
        return x.to(dtype)
    if isinstance(x, Symbol):
        return x
    require(isinstance(x, float) or -(2**63) <= x < 2**64, f"{x} does not fit in 64 bits")
    number: bool | int | float = narrow(np.asarray(x), dtype).item()
    return number


def checked(x: Operand, dtype: str) -> Operand:
    """As `convert`, for a number that is stored as it is: PyTorch refuses one that is too large."""
    if isinstance(x, int | float) and dtype in INTEGERS:
        limits = np.iinfo(dtype)
        low = -limits.max if dtype == "uint8" else limits.min
        require(math.isfinite(x) and low <= x <= limits.max, f"{x} does not fit in {dtype}")
    return convert(x, dtype)


def builder_of(operands: Sequence[Operand]) -> Builder:
    owners = [x.builder for x in operands if isinstance(x, Tensor | Symbol)]
    require(owners, "needs a tensor among its operands")
    return owners[0]


def as_tensor(b: Builder, x: Operand, dtype: str) -> Tensor:
    x = checked(x, dtype)
    return x if isinstance(x, Tensor) else scalar(b, x, dtype)


def _unwrapped(x: Operand) -> Operand:
    """A constant of rank 0 as a number, which costs a kernel no binding and no loads."""
    if isinstance(x, Tensor) and x.rank == 0 and x.data is not None:
        number: bool | int | float = x.data.item()
        return number
    return x


def apply(op: str, *operands: Operand, dtype: str | None = None) -> Tensor:
    """Add an elementwise core op, computed in `dtype` or else in the promoted dtype."""
    b, dtype = builder_of(operands), dtype or result_type(*operands)
    # Scaling keeps a number's fp32 precision beside fp16. The other ops round it first.
    numbers = wide(dtype) if OPS[op].scales else dtype
    values = [
        convert(x, dtype if isinstance(x, Tensor) else numbers) for x in map(_unwrapped, operands)
    ]
    if not any(isinstance(x, Tensor) for x in values):
        values[0] = as_tensor(b, values[0], dtype)
    return b.op(op, *values)

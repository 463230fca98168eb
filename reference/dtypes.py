"""Element types, by their NumPy names."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
Scalar = bool | int | float

FLOATS = ("float32", "float16")
INTEGERS = ("int32", "int64", "int16", "int8", "uint8")
NUMBERS = FLOATS + INTEGERS
DTYPES = (*NUMBERS, "bool")

# `dtype.name` is computed in Python on every access, which shows in the fuzzer's profile.
_NAMES = {np.dtype(name): name for name in DTYPES}


def dtype_of(array: Array) -> str:
    return _NAMES.get(array.dtype) or array.dtype.name


def widen(array: Array | Scalar) -> Array:
    """The same numbers in the types that the reference computes in: float64 or int64."""
    array = np.asarray(array)
    return array.astype(np.float64 if array.dtype.kind == "f" else np.int64, copy=False)


def narrow(array: Array, dtype: str) -> Array:
    """Cast as PyTorch does: floats round and overflow to infinity, and integers wrap."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(array).astype(dtype, copy=False)

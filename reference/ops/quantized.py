"""Quantized weights. Packed int4 is a uint8 tensor with two values to a byte."""

import numpy as np

from texeltwin.reference.dtypes import FLOATS, Array
from texeltwin.reference.errors import Error, require
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.op import Meta, check_rank, common_dtype, declare, error_of, fp32

# What each encoding is stored as. The int4 ones hold the even column in the low nibble: "int4" is
# two's complement, and "uint4" runs from 0 to 15.
ENCODINGS = {"int8": "int8", "uint8": "uint8", "int4": "uint8", "uint4": "uint8"}


def _shape(codes: Meta, scales: Meta, zeros: Meta | None, *, encoding: str) -> Meta:
    """(codes - zeros) * scales. Each row's columns share scales in groups of equal size."""
    require(ENCODINGS.get(encoding) == codes.dtype, f"{codes.dtype} does not hold {encoding}")
    check_rank("the codes", codes, 2)
    check_rank("the scales", scales, 2)
    rows, columns = codes.shape[0], codes.shape[1] * (2 if encoding.endswith("4") else 1)
    groups = scales.shape[1]
    if scales.shape[0] != rows or not groups or columns % groups:
        raise Error(f"scales of shape {scales.shape} do not suit {rows} rows of {columns}")
    require(zeros is None or zeros.shape == scales.shape, "zeros and scales differ in shape")
    return Meta((rows, columns), common_dtype(scales, zeros))


def _decode(codes: Array, encoding: str) -> Array:
    if encoding.endswith("4"):
        codes = np.stack([codes % 16, codes // 16], -1).reshape(len(codes), 2 * codes.shape[1])
    return np.where(codes < 8, codes, codes - 16) if encoding == "int4" else codes


def _per_column(groups: Array, columns: int) -> Array:
    return groups.repeat(columns // groups.shape[1], 1)


def dequantize(codes: Array, scales: Array, zeros: Array | None, *, encoding: str) -> Array:
    levels = _decode(codes, encoding)
    if zeros is not None:
        levels = levels - _per_column(zeros, levels.shape[1])
    return np.asarray(levels * _per_column(scales, levels.shape[1]))


def _bound(
    result: Array, codes: Estimate, scales: Estimate, zeros: Estimate | None, *, encoding: str
) -> Array:
    def per_column(x: Estimate) -> Estimate:
        return Estimate(
            _per_column(x.value, result.shape[1]), _per_column(x.error, result.shape[1])
        )

    uncertain = np.where(codes.error > 0, np.inf, 0.0).repeat(2 if encoding.endswith("4") else 1, 1)
    levels = Estimate(_decode(codes.value, encoding).astype(np.float64), uncertain)
    if zeros:
        levels = fp32("sub", levels, per_column(zeros))
    return error_of(fp32("mul", levels, per_column(scales)), result)


# Quantized weights must reach the device as they are, so they are never folded.
declare("dequantize", FLOATS, _shape, dequantize, _bound, typed_by_result=True, folds=False)

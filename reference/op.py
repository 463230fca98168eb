"""The declaration of a core op, the registry of ops, and helpers for their shapes and bounds."""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.errors import Error
from texeltwin.reference.estimate import Estimate, stored


class Meta(NamedTuple):
    """A tensor's shape and dtype."""

    shape: Shape
    dtype: str


class Sharing(NamedTuple):
    """How the elements of a row depend on a statistic that they share, such as the row's sum."""

    dims: Shape
    # For each statistic, how every element changes when that statistic has an error.
    directions: Sequence[Array]
    # Each element's error if the statistics were exact.
    error: Array


class EpilogueStage(IntEnum):
    """The ops that backends fuse after a matrix product or a convolution, in running order."""

    NORM = 1
    RESIDUAL = 2
    ACTIVATION = 3


@dataclass(frozen=True)
class Op:
    """A core op. Each of its functions takes operands by position and attributes by name."""

    name: str
    dtypes: tuple[str, ...]
    # The result's Meta, from the operands' Metas. It rejects whatever `value` could not compute.
    shape: Callable[..., Meta]
    # The true result, from float64 or int64 arrays.
    value: Callable[..., Array]
    # Each element's error bound before it is stored, from that result and the operands' Estimates.
    bound: Callable[..., Array]
    # It only moves elements, so storing the result rounds nothing.
    moves: bool = False
    # The most elements that it combines into one, from the operands' Metas.
    terms: Callable[..., int] | None = None
    # For an op that normalizes rows: their Sharing, from the same arguments as `bound`.
    sharing: Callable[..., Sharing] | None = None
    # Its float result is discontinuous, so the least change in an operand can move it far.
    jumps: bool = False
    # It computes in the dtype of its result, and not in that of its first tensor.
    typed_by_result: bool = False
    # Its second operand holds indices into the dim `dim` of its first.
    takes_indices: bool = False
    # Its result is int64 indices.
    gives_indices: bool = False
    # It works on the height and width of an image.
    takes_images: bool = False
    # It is a prefix sum, so its work does not grow with `terms`.
    scans: bool = False
    # It is built on a matrix product, and so is one of the ops that fp16 is there to speed up.
    is_product: bool = False
    # A plain number among its operands can end up in the result, so in fp16 it is clamped to range.
    saturates: bool = False
    # A plain number among its operands is a factor or a divisor, which PyTorch keeps in fp32.
    scales: bool = False
    # It only multiplies its operands, or only converts its operand to the attribute `dtype`.
    multiplies: bool = False
    converts: bool = False
    # It only drops a dim, keeping the elements at the attribute `index`.
    selects: bool = False
    # Each result is a copy of an element or of a plain number, so it does no arithmetic.
    fills: bool = False
    # An importer may compute it ahead of time when its operands are constants.
    folds: bool = True
    # The stages that can be fused after this op, and the stage as which it fuses after another.
    epilogue: tuple[EpilogueStage, ...] = ()
    fuses_as: EpilogueStage | None = None

    def estimate(self, dtype: str, /, *operands: Estimate | None, **attrs: Any) -> Estimate:
        value = np.asarray(self.value(*(x and x.value for x in operands), **attrs))
        error = np.asarray(self.bound(value, *operands, **attrs))
        if self.moves:
            return Estimate(value, error, all(x.given for x in operands if x))
        return stored(value, error, dtype)


OPS: dict[str, Op] = {}


def registered[T](table: dict[str, T], ops: Sequence[str]) -> Callable[[T], T]:
    """A decorator that registers a function in a table, under each of these ops."""

    def register(function: T) -> T:
        table.update(dict.fromkeys(ops, function))
        return function

    return register


def import_families(package: str, folders: Sequence[str]) -> None:
    """Import every module of a package of op families, so that each registers its ops."""
    for module in pkgutil.iter_modules(folders):
        importlib.import_module(f"{package}.{module.name}")


def declare(
    name: str,
    dtypes: tuple[str, ...],
    shape: Callable[..., Meta],
    value: Callable[..., Array],
    bound: Callable[..., Array] | None = None,
    **facts: Any,
) -> None:
    """Register an op. Without a bound it only moves elements, and their errors move with them."""

    def moved(_: Array, *operands: Estimate, **attrs: Any) -> Array:
        return value(*(x.error for x in operands), **attrs)

    OPS[name] = Op(name, dtypes, shape, value, bound or moved, moves=bound is None, **facts)


def fp32(name: str, *operands: Estimate | float | None, **attrs: Any) -> Estimate:
    """Apply an op to Estimates in fp32. An op that is a formula of others derives its bound so."""
    estimates = [
        Estimate.exact(np.float32(x).item()) if isinstance(x, float) else x for x in operands
    ]
    return OPS[name].estimate("float32", *estimates, **attrs)


def error_of(formula: Estimate, result: Array) -> Array:
    """The error bound of a formula built with `fp32`, measured from the true result."""
    return formula.error + distance(formula.value, result)


def distance(a: Array, b: Array) -> Array:
    """|a - b|: 0 between like infinities or NaNs, and infinite between unlike ones."""
    gap: Array = np.abs(np.subtract(a, b, dtype=np.float64))
    if not np.isnan(gap).any():
        return gap
    alike = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(alike, 0.0, np.where(np.isnan(gap), np.inf, gap))


def common_dtype(*operands: object) -> str:
    """The one dtype of the tensors among the operands."""
    dtypes = {x.dtype for x in operands if isinstance(x, Meta)}
    if len(dtypes) != 1:
        raise Error(f"needs tensors of one dtype, not {sorted(dtypes)}")
    return dtypes.pop()


def broadcast(*shapes: Shape) -> Shape:
    longest = max(shapes, key=len)
    if all(shape == longest[len(longest) - len(shape) :] for shape in shapes):
        return longest  # The usual case, for which NumPy is slow.
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise Error(f"cannot broadcast shapes {' and '.join(map(str, shapes))}") from None


def check_dims(x: Meta, dims: Sequence[int]) -> None:
    """Dims in a graph are never negative: importers normalize them."""
    if len(set(dims)) < len(dims) or not all(0 <= dim < len(x.shape) for dim in dims):
        raise Error(f"dims {tuple(dims)} are not distinct dims of shape {x.shape}")


def check_rank(name: str, x: Meta, *ranks: int) -> None:
    if len(x.shape) not in ranks:
        raise Error(f"{name} must have rank {' or '.join(map(str, ranks))}, not shape {x.shape}")


def per_channel(vector: Array, x: Array) -> Array:
    """A vector, reshaped to broadcast along dim 1 of `x`."""
    return vector.reshape(vector.shape + (1,) * (x.ndim - 2))


def with_size(shape: Shape, dim: int, *sizes: int) -> Shape:
    """`shape` with one dim replaced by any number of dims."""
    return (*shape[:dim], *sizes, *shape[dim + 1 :])

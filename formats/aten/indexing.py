"""Reading and writing at positions that a tensor gives."""

from collections.abc import Sequence

import numpy as np

from texeltwin.formats.aten.creation import full
from texeltwin.formats.aten.elementwise import masked_fill
from texeltwin.formats.aten.movement import (
    expand,
    flatten,
    permute,
    reshape,
    reshape_as,
    select,
    unsqueeze,
    with_rank,
)
from texeltwin.formats.aten.promotion import apply
from texeltwin.formats.aten.registry import rule
from texeltwin.formats.builder import Operand, Size, Tensor, positions
from texeltwin.reference.errors import UnsupportedError, require
from texeltwin.reference.graph import MAX_NUMEL

Indices = Sequence[Tensor | None]


@rule("embedding")
def embedding(table: Tensor, index: Tensor) -> Tensor:
    return table.op("index_select", index, dim=0, wrap=False)


@rule("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    result = with_rank(x, 1).op("index_select", with_rank(index, 1), dim=x.dim(dim), wrap=False)
    return result if x.rank else reshape(result, ())


@rule("gather")
def gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if 0 in index.sizes:  # PyTorch then checks nothing else.
        return full(x.builder, index.sizes, 0, x.dtype)
    result = with_rank(x, 1).op("gather", with_rank(index, 1), dim=x.dim(dim))
    return result if index.rank else reshape(result, ())


@rule("scatter.src", "scatter.value", op="scatter")
@rule("scatter_add", op="scatter_add")
def _scatter(x: Tensor, dim: int, index: Tensor, source: Operand, *, op: str) -> Tensor:
    if 0 in index.sizes:
        return x
    if not isinstance(source, Tensor):
        source = full(x.builder, index.sizes, source, x.dtype)
    result = with_rank(x, 1).op(op, with_rank(index, 1), with_rank(source, 1), dim=x.dim(dim))
    return result if x.rank else reshape(result, ())


@rule("index_copy")
def index_copy(
    x: Tensor, dim: int, index: Tensor, source: Tensor, *, op: str = "scatter"
) -> Tensor:
    index, source = with_rank(index, 1), with_rank(source, 1)
    for _ in range(x.dim(dim) + 1, x.rank):
        index = unsqueeze(index, -1)
    return _scatter(x, dim, expand(index, source.sizes), source, op=op)


@rule("index_add")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Operand = 1) -> Tensor:
    scaled = source if alpha == 1 else apply("mul", source, alpha, dtype=x.dtype)
    return index_copy(x, dim, index, scaled, op="scatter_add")


def _is_mask(index: Tensor) -> bool:
    return index.dtype in ("bool", "uint8")


def _by_dim(indices: Indices) -> dict[int, Tensor]:
    """The integer index of each dim that has one. A mask gives one for each of its own dims."""
    plain: list[Tensor | None] = []
    for index in indices:
        if index is None or not _is_mask(index):
            plain.append(index)
        elif index.data is None or not index.rank:
            raise UnsupportedError("a mask would make a shape depend on data")
        else:
            plain += [index.builder.constant(at.astype(np.int64)) for at in index.data.nonzero()]
    return {dim: index for dim, index in enumerate(plain) if index}


def _wrapped(index: Tensor, size: Size) -> Tensor:
    """The index counted from the front. Looking it up is also what checks its range."""
    return positions(index.builder, size).op("index_select", index, dim=0, wrap=True)


def _joined(x: Tensor, indices: dict[int, Tensor]) -> tuple[list[int], int, Tensor]:
    """Merge indices. Gives a dim order with the indexed dims together, the first, and a flat index.

    As in NumPy, indexed dims that are not neighbours move to the front.
    """
    dims = list(indices)
    require(dims and dims[-1] < x.rank, f"the indices do not suit shape {x.shape}")
    order = list(range(x.rank))
    if dims != order[dims[0] : dims[-1] + 1]:
        order = dims + [dim for dim in order if dim not in dims]
    index = _wrapped(indices[dims[0]], x.size(dims[0]))
    for dim in dims[1:]:
        index = index.op("mul", x.size(dim)).op("add", _wrapped(indices[dim], x.size(dim)))
    return order, order.index(dims[0]), index


@rule("index.Tensor", "_unsafe_index.Tensor")
def index_tensor(x: Tensor, indices: Indices) -> Tensor:
    by_dim = _by_dim(indices)
    if len(by_dim) == 1:
        ((dim, index),) = by_dim.items()
        return x.op("index_select", index, dim=dim, wrap=True)
    order, dim, index = _joined(x, by_dim)
    flat = flatten(permute(x, order), dim, dim + len(by_dim) - 1)
    return flat.op("index_select", index, dim=dim, wrap=False)


def _put_where(x: Tensor, indices: Indices, value: Tensor, accumulate: bool) -> Tensor:
    """`x[mask] = value`, where one value serves every position."""
    ((dim, mask),) = ((dim, index) for dim, index in enumerate(indices) if index)
    for _ in range(dim + mask.rank, x.rank):
        mask = unsqueeze(mask, -1)
    value = reshape(value, ())
    return masked_fill(x, mask.to("bool"), apply("add", x, value) if accumulate else value)


@rule("index_put", "_unsafe_index_put")
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    values = values.to(x.dtype)
    if [_is_mask(index) for index in indices if index] == [True] and set(values.sizes) <= {1}:
        return _put_where(x, indices, values, accumulate)
    by_dim = _by_dim(indices)
    order, dim, index = _joined(x, by_dim)
    moved, count = permute(x, order), len(by_dim)
    before, after = moved.sizes[:dim], moved.sizes[dim + count :]
    shape = [*before, *index.sizes, *after]
    while values.rank > len(shape):
        values = select(values, 0, 0)
    index = flatten(index)
    source = reshape(expand(values, shape), [*before, index.size(0), *after])
    op = "scatter_add" if accumulate else "scatter"
    result = index_copy(flatten(moved, dim, dim + count - 1), dim, index, source, op=op)
    return permute(reshape_as(result, moved), [order.index(d) for d in range(x.rank)])


@rule("one_hot")
def one_hot(index: Tensor, classes: Size = -1) -> Tensor:
    if classes == -1:
        raise UnsupportedError("without num_classes, a shape would depend on data")
    every = positions(index.builder, classes)
    return unsqueeze(embedding(every, index), -1).op("eq", every).to("int64")


@rule("take")
def take(x: Tensor, index: Tensor) -> Tensor:
    return flatten(x).op("index_select", index, dim=0, wrap=True)


@rule("tril", keep="le")
@rule("triu", keep="ge")
def _triangle(x: Tensor, diagonal: Size = 0, *, keep: str) -> Tensor:
    rows, columns = (positions(x.builder, size) for size in x.sizes[-2:])
    if isinstance(diagonal, int):
        diagonal = max(-MAX_NUMEL, min(diagonal, MAX_NUMEL))
    return columns.op(keep, unsqueeze(rows.op("add", diagonal), 1)).op("where", x, 0)

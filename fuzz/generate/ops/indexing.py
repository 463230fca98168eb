from collections.abc import Sequence

from texeltwin.fuzz.generate.data import Random
from texeltwin.fuzz.generate.draft import Draft, Size, Value, generates
from texeltwin.fuzz.generate.ops.movement import HAS_DIMS, any_dim
from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.layout import MAX_RANK
from texeltwin.reference.ops.indexing import INDEX_DTYPES


def _computed(draft: Draft, dims: Sequence[Size], size: Size) -> Value | None:
    """Indices that another node computes, as they are in real models."""
    if draft.chance(50) and draft.allows("remainder"):
        x = draft.shaped(dims, draft.pick(INDEX_DTYPES), "wide", constant=0)
        return draft.node("remainder", x, min(size))
    if len(dims) < MAX_RANK and draft.allows("argmax"):
        x = draft.source([*dims, tuple(min(n, 5) for n in size)], "float32", "signed")
        return draft.node("argmax", x, dim=len(dims), keepdim=False)
    return None


def _indices(draft: Draft, dims: Sequence[Size], size: Size, wrap: bool = False) -> Value:
    """Indices into a dim of `size`. Now and then one is just outside, which must be an error."""
    if draft.chance(20) and (computed := _computed(draft, dims, size)):
        return computed
    dtype, stray = draft.pick(INDEX_DTYPES), draft.chance(12)

    def filler(rng: Random, shape: Shape, scenario: int) -> Array:
        end = size[scenario] if scenario >= 0 else min(size)
        low = -end if wrap else 0
        places = rng.integers(low, end, shape)[...]
        if stray and places.size:
            outside = (end, low - 1, 2**32 if dtype == "int64" else end)
            places.flat[rng.integers(places.size)] = outside[rng.integers(3)]
        return places.astype(dtype)

    return draft.source(dims, dtype, filler, constant=30)


@generates("index_select", weight=3)
def index_select(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype, HAS_DIMS, least=1)
    dim, wrap = any_dim(draft, x), draft.chance(50)
    most = 9 if x.numel < 100 * x.dims[dim][0] else 2
    rank = min(draft.pick((1, 1, 1, 1, 0, 2, 2, 3)), MAX_RANK + 1 - x.rank)
    dims = [draft.size(most if i < 2 else 2) for i in range(rank)]
    return draft.node(op, x, _indices(draft, dims, x.dims[dim], wrap), dim=dim, wrap=wrap)


@generates("gather", "scatter", "scatter_add", weight=2, family="gather or scatter")
def gather_or_scatter(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype, HAS_DIMS, least=1)
    dim = any_dim(draft, x)
    dims = [tuple(max(n - 1, 1) for n in size) if draft.chance(20) else size for size in x.dims]
    dims[dim] = draft.size(min(2 * x.dims[dim][0] + 1, 40))
    indices = _indices(draft, dims, x.dims[dim])
    if op == "gather":
        return draft.node(op, x, indices, dim=dim)
    if draft.chance(20):
        dims[-1] = tuple(n + 1 for n in dims[-1])
    return draft.node(op, x, indices, draft.shaped(dims, dtype), dim=dim)

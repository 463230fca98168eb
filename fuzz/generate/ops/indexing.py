from collections.abc import Sequence

from texeltwin.fuzz.generate.data import Random
from texeltwin.fuzz.generate.draft import Size, Sketch, Value, grows
from texeltwin.fuzz.generate.ops.movement import HAS_DIMS, any_dim
from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.layout import MAX_RANK
from texeltwin.reference.ops.indexing import INDEX_DTYPES


def _computed(sketch: Sketch, dims: Sequence[Size], size: Size) -> Value | None:
    """Places that another node works out, as a model's are."""
    if sketch.chance(50) and sketch.allows("remainder"):
        x = sketch.shaped(dims, sketch.pick(INDEX_DTYPES), "wide", constant=0)
        return sketch.node("remainder", x, min(size))
    if len(dims) < MAX_RANK and sketch.allows("argmax"):
        x = sketch.source([*dims, tuple(min(n, 5) for n in size)], "float32", "signed")
        return sketch.node("argmax", x, dim=len(dims), keepdim=False)
    return None


def _indices(sketch: Sketch, dims: Sequence[Size], size: Size, wrap: bool = False) -> Value:
    """Places in a dim of `size`. Now and then one is just outside, which must be an error."""
    if sketch.chance(20) and (computed := _computed(sketch, dims, size)):
        return computed
    dtype, stray = sketch.pick(INDEX_DTYPES), sketch.chance(12)

    def filler(rng: Random, shape: Shape, scenario: int) -> Array:
        end = size[scenario] if scenario >= 0 else min(size)
        low = -end if wrap else 0
        places = rng.integers(low, end, shape)[...]
        if stray and places.size:
            outside = (end, low - 1, 2**32 if dtype == "int64" else end)
            places.flat[rng.integers(places.size)] = outside[rng.integers(3)]
        return places.astype(dtype)

    return sketch.source(dims, dtype, filler, constant=30)


@grows("index_select", weight=3)
def index_select(sketch: Sketch, op: str, dtype: str) -> Value:
    x = sketch.tensor(dtype, HAS_DIMS, least=1)
    dim, wrap = any_dim(sketch, x), sketch.chance(50)
    most = 9 if x.numel < 100 * x.dims[dim][0] else 2
    rank = min(sketch.pick((1, 1, 1, 1, 0, 2, 2, 3)), MAX_RANK + 1 - x.rank)
    dims = [sketch.size(most if i < 2 else 2) for i in range(rank)]
    return sketch.node(op, x, _indices(sketch, dims, x.dims[dim], wrap), dim=dim, wrap=wrap)


@grows("gather", "scatter", "scatter_add", weight=2)
def gather_or_scatter(sketch: Sketch, op: str, dtype: str) -> Value:
    x = sketch.tensor(dtype, HAS_DIMS, least=1)
    dim = any_dim(sketch, x)
    dims = [tuple(max(n - 1, 1) for n in size) if sketch.chance(20) else size for size in x.dims]
    dims[dim] = sketch.size(min(2 * x.dims[dim][0] + 1, 40))
    indices = _indices(sketch, dims, x.dims[dim])
    if op == "gather":
        return sketch.node(op, x, indices, dim=dim)
    if sketch.chance(20):
        dims[-1] = tuple(n + 1 for n in dims[-1])
    return sketch.node(op, x, indices, sketch.shaped(dims, dtype), dim=dim)

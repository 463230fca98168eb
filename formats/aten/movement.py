"""Views, copies, joins and splits."""

import itertools
import math
from collections.abc import Sequence

from texeltwin.formats.aten.promotion import checked, promote
from texeltwin.formats.aten.registry import Ints, Sizes, exact, rule
from texeltwin.formats.builder import Operand, Size, Symbol, Tensor, upper_bound
from texeltwin.reference.dtypes import Scalar
from texeltwin.reference.errors import require

# An end this far out means "to the end", and would overflow a shader's integers.
_OPEN_END = 2**31 - 1
_MAX_REPEATS = 2**14


def repeats(count: int) -> range:
    """The range of a loop that adds nodes. It is limited, as a damaged file could make it huge."""
    require(count <= _MAX_REPEATS, f"{count} steps are past the limit of {_MAX_REPEATS}")
    return range(count)


@rule("alias", "clone", "contiguous", "detach", "lift_fresh", "resolve_conj", "resolve_neg")
@exact("et_vk.prepack.default", "dim_order_ops._clone_dim_order.default")
def identity(x: Tensor) -> Tensor:
    return x


@rule("view", "reshape", "_unsafe_view")
def reshape(x: Tensor, shape: Sizes) -> Tensor:
    shape = [_missing_size(x, shape) if size == -1 else size for size in shape]
    if shape == x.sizes:
        return x
    # A -1 costs the host nothing, but a symbolic integer costs it a node.
    if len(_symbols(shape)) == 1 and not {0, -1} & set(shape):
        shape = [-1 if isinstance(size, Symbol) else size for size in shape]
    return x.op("reshape", shape=shape)


def _symbols(sizes: Sizes) -> list[str]:
    return sorted(size.name for size in sizes if isinstance(size, Symbol))


def _missing_size(x: Tensor, shape: Sizes) -> int:
    """The size that the -1 in `shape` stands for, or -1 again if that varies."""
    have, known = (math.prod(n for n in sizes if isinstance(n, int)) for sizes in (x.sizes, shape))
    return have // -known if known < 0 and _symbols(shape) == _symbols(x.sizes) else -1


@rule("view_as", "reshape_as")
def reshape_as(x: Tensor, other: Tensor) -> Tensor:
    return reshape(x, other.sizes)


@rule("flatten.using_ints")
def flatten(x: Tensor, start: int = 0, end: int = -1) -> Tensor:
    sizes, start, end = x.sizes, x.dim(start), x.dim(end) + 1
    return reshape(x, [*sizes[:start], math.prod(sizes[start:end]), *sizes[end:]])


@rule("unflatten.int")
def unflatten(x: Tensor, dim: int, parts: Sizes) -> Tensor:
    sizes, dim = x.sizes, x.dim(dim)
    if -1 in parts:
        rest = sizes[dim] // math.prod([part for part in parts if part != -1])
        parts = [rest if part == -1 else part for part in parts]
    return reshape(x, [*sizes[:dim], *parts, *sizes[dim + 1 :]])


@rule("permute")
def permute(x: Tensor, dims: Ints) -> Tensor:
    order = [x.dim(dim) for dim in dims]
    return x if order == list(range(x.rank)) else x.op("permute", dims=order)


@rule("transpose.int", "t")
def transpose(x: Tensor, a: int = 0, b: int = -1) -> Tensor:
    swapped = {x.dim(a): x.dim(b), x.dim(b): x.dim(a)}
    return permute(x, [swapped.get(dim, dim) for dim in range(x.rank)])


@rule("mT")
def transpose_matrices(x: Tensor) -> Tensor:
    return transpose(x, -2, -1) if x.rank else x


@rule("numpy_T")
def reverse_dims(x: Tensor) -> Tensor:
    return permute(x, range(x.rank)[::-1])


@rule("unsqueeze")
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    return x.op("unsqueeze", dim=x.dim(dim, added=1))


def with_rank(x: Tensor, rank: int) -> Tensor:
    """`x` with leading dims of size 1, if its rank is lower."""
    return x if x.rank >= rank else with_rank(unsqueeze(x, 0), rank)


@rule("select.int")
def select(x: Tensor, dim: int, index: Size) -> Tensor:
    return x.op("select", dim=x.dim(dim), index=index)


@rule("squeeze", "squeeze.dim", "squeeze.dims")
def squeeze(x: Tensor, dims: Ints | None = None) -> Tensor:
    dims = [dims] if isinstance(dims, int) else dims
    chosen = range(x.rank) if dims is None else {x.dim(dim) for dim in dims}
    for dim in sorted(chosen, reverse=True):
        is_one = x.shape[dim : dim + 1] == (1,)
        if isinstance(size := x.size(dim), Symbol):
            reason = f"the rank that squeeze gives depends on whether dim {dim} has size 1"
            x.builder.guard(f"{size.name} {'==' if is_one else '!='} 1", reason)
        if is_one:
            x = select(x, dim, 0)
    return x


@rule("expand", "broadcast_to")
def expand(x: Tensor, shape: Sizes) -> Tensor:
    added = len(shape) - x.rank
    require(added >= 0, f"cannot expand shape {x.shape} to rank {len(shape)}")
    kept = [-1 if want == have else want for want, have in zip(shape[added:], x.sizes)]
    return x if not added and set(kept) <= {-1} else x.op("expand", shape=[*shape[:added], *kept])


@rule("expand_as")
def expand_as(x: Tensor, other: Tensor) -> Tensor:
    return expand(x, other.sizes)


@rule("copy")
def copy(x: Tensor, source: Tensor) -> Tensor:
    return expand_as(source.to(x.dtype), x)


def _window(x: Tensor, dim: int, start: Size, end: Size | None, step: Size) -> dict[str, object]:
    """The attributes of a slice, or none if it takes everything."""
    if end == x.size(dim) or (isinstance(end, int) and end >= _OPEN_END):
        end = None
    whole = (start, end, step) == (0, None, 1)
    return {} if whole else {"dim": x.dim(dim), "start": start, "end": end, "step": step}


@rule("slice.Tensor")
def sliced(
    x: Tensor, dim: int = 0, start: Size = 0, end: Size | None = None, step: Size = 1
) -> Tensor:
    window = _window(x, dim, start, end, step)
    return x.op("slice", **window) if window else x


@rule("narrow")
def narrow(x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    if isinstance(start, Symbol):
        is_negative = x.builder.integer("sym_min", x.builder.integer("sym_max", 0 - start, 0), 1)
        start += is_negative * x.size(dim)
    elif start < 0:
        start += x.size(dim)
    return sliced(x, dim, start, start + length)


@rule("slice_scatter")
def slice_scatter(
    x: Tensor,
    source: Tensor,
    dim: int = 0,
    start: Size = 0,
    end: Size | None = None,
    step: Size = 1,
) -> Tensor:
    window = _window(x, dim, start, end, step)
    return x.op("slice_scatter", source.to(x.dtype), **window) if window else copy(x, source)


@rule("select_scatter")
def select_scatter(x: Tensor, source: Tensor, dim: int, index: Size) -> Tensor:
    dim = x.dim(dim)
    # A step past the end takes one element, whatever the sign of the index.
    return slice_scatter(x, unsqueeze(source, dim), dim, index, None, x.size(dim) + 1)


@rule("split_with_sizes", "unsafe_split_with_sizes", "split.sizes")
def split_with_sizes(x: Tensor, sizes: Sizes, dim: int = 0) -> list[Tensor]:
    starts = list(itertools.accumulate(sizes, initial=0))
    return [sliced(x, dim, start, end) for start, end in itertools.pairwise(starts)]


@rule("split.Tensor", "unsafe_split.Tensor")
def split(x: Tensor, size: Size, dim: int = 0) -> list[Tensor]:
    """The number of pieces is fixed: it is that at the largest shape."""
    length = max(upper_bound(size), 1)
    count = max(-(-x.shape[x.dim(dim)] // length), 1)
    return split_with_sizes(x, [size for _ in repeats(count)], dim)


@rule("chunk", "unsafe_chunk")
def chunk(x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    if x.size(dim) == 0:
        return [x for _ in repeats(chunks)]
    return split(x, (x.size(dim) + (chunks - 1)) // chunks, dim)


@rule("unbind.int")
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [select(x, dim, index) for index in repeats(x.shape[x.dim(dim)])]


@rule("cat")
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = tensors[0].dtype
    for x in tensors:
        dtype = promote(dtype, x.dtype)
    # For backward compatibility, PyTorch joins a tensor of shape (0,) with one of any shape.
    rank = max(x.rank for x in tensors)
    pieces = [x.to(dtype) for x in tensors if x.rank == rank or x.shape != (0,)]
    pieces = [x for x in pieces if x.sizes != [0] and x.size(dim) != 0] or pieces[:1]
    first, *rest = pieces
    return first.op("cat", *rest, dim=first.dim(dim)) if rest else first


@rule("stack")
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return cat([unsqueeze(x, dim) for x in tensors], dim)


@rule("flip")
def flip(x: Tensor, dims: Ints) -> Tensor:
    return x.op("flip", dims=sorted(map(x.dim, dims))) if x.rank and dims else x


@rule("unfold")
def unfold(x: Tensor, dim: int, size: Size, step: Size) -> Tensor:
    if not x.rank:
        return sliced(unsqueeze(x, 0), 0, 0, size)
    return x.op("unfold", dim=x.dim(dim), size=size, step=step)


def _repeated(x: Tensor, dim: int, count: Size, *, inner: bool) -> Tensor:
    if count == 1:
        return x
    shape: list[Size] = [-1] * x.rank
    shape.insert(dim + inner, count)
    return flatten(expand(unsqueeze(x, dim + inner), shape), dim, dim + 1)


@rule("repeat")
def repeat(x: Tensor, counts: Sizes) -> Tensor:
    """Repeat one dim at a time, so that the rank grows by no more than one."""
    x = with_rank(x, len(counts))
    for dim, count in enumerate(counts):
        x = _repeated(x, dim, count, inner=False)
    return x


@rule("repeat_interleave.self_int")
def repeat_interleave(x: Tensor, count: Size, dim: int | None = None) -> Tensor:
    if dim is None:
        x, dim = flatten(x), 0
    return _repeated(x, x.dim(dim), count, inner=True)


@rule("pixel_shuffle")
def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.sizes
    channels //= factor * factor
    blocks = reshape(x, [math.prod(batch) * channels, factor, factor, height, width])
    shape = [*batch, channels, height * factor, width * factor]
    return reshape(permute(blocks, (0, 3, 1, 4, 2)), shape)


@rule("pixel_unshuffle")
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.sizes
    height, width = height // factor, width // factor
    blocks = reshape(x, [math.prod(batch) * channels, height, factor, width, factor])
    shape = [*batch, channels * (factor * factor), height, width]
    return reshape(permute(blocks, (0, 2, 4, 1, 3)), shape)


@rule("constant_pad_nd")
def constant_pad_nd(x: Tensor, pad: Sizes, value: Operand = 0) -> Tensor:
    if set(pad) <= {0}:
        return x
    amounts = [*pad, *[0] * (2 * x.rank - len(pad))]
    fill = checked(value, x.dtype)
    return x.op("constant_pad_nd", fill, before=amounts[-2::-2], after=amounts[::-2])


def _edges(x: Tensor, dim: int, before: Size, after: Size, mode: str) -> tuple[Tensor, Tensor]:
    """The padding that goes before and after `x`, for amounts that are not negative."""
    size = x.size(dim)
    if mode == "replicate":
        first, last = sliced(x, dim, 0, 1), sliced(x, dim, -1)
        rest: list[Size] = [-1] * (-dim - 1)
        lead = [-1] * (x.rank + dim)
        return expand(first, [*lead, before, *rest]), expand(last, [*lead, after, *rest])
    most = x.shape[dim] - (mode == "reflect")
    require(max(map(upper_bound, (before, after))) <= most, f"{mode} padding is over {most}")
    if mode == "circular":
        return sliced(x, dim, size - before), sliced(x, dim, 0, after)
    ends = sliced(x, dim, 1, before + 1), sliced(x, dim, size - after - 1, -1)
    return flip(ends[0], [dim]), flip(ends[1], [dim])


@rule("pad")
@rule("reflection_pad1d", "reflection_pad2d", "reflection_pad3d", mode="reflect")
@rule("replication_pad1d", "replication_pad2d", "replication_pad3d", mode="replicate")
def pad(x: Tensor, amounts: Sizes, mode: str = "constant", value: Scalar = 0) -> Tensor:
    if mode == "constant":
        return constant_pad_nd(x, amounts, value)
    require(mode in ("reflect", "replicate", "circular"), f"unknown mode {mode!r}")
    crop = [x.builder.integer("sym_min", n, 0) for n in amounts]
    # A circular pad wraps what is left after cropping. The others mirror the whole.
    x = constant_pad_nd(x, crop) if mode == "circular" else x
    added = [n - cropped for n, cropped in zip(amounts, crop)]
    for dim, (before, after) in enumerate(zip(added[::2], added[1::2]), 1):
        start, end = _edges(x, -dim, before, after, mode)
        x = cat([*([start] if before else []), x, *([end] if after else [])], -dim)
    return x if mode == "circular" else constant_pad_nd(x, crop)


@rule("diagonal")
def diagonal(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    pair = [x.dim(first), x.dim(second)]
    x = permute(x, [*(dim for dim in range(x.rank) if dim not in pair), *pair])
    x = sliced(x, -1 if offset > 0 else -2, abs(offset))
    count = x.builder.integer("sym_min", x.size(-2), x.size(-1))
    return sliced(sliced(flatten(x, -2), -1, step=x.size(-1) + 1), -1, 0, count)

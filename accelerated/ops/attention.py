"""Attention: in one kernel where it is small, and otherwise as two products around a softmax."""

import math

from texeltwin.accelerated.kernels.dispatch import lanes
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Context
from texeltwin.accelerated.lowering.gemm import epilogue
from texeltwin.accelerated.lowering.registry import lowers
from texeltwin.accelerated.lowering.rows import row_params
from texeltwin.accelerated.ops.matrix import multiply
from texeltwin.accelerated.ops.normalization import softmax
from texeltwin.reference.layout import ceil_div, round_up
from texeltwin.reference.op import broadcast

# How many of an attention's scores exist at once.
_MAX_SCORES = 1 << 26
# The products are quicker once each core has more multiplications than this, unless the vectors
# are so short that the time goes on storing the scores.
_FUSED_WORK, _SHORT = 600_000, 32
# How many keys one thread can take, and how many threads can share a row.
_MAX_HELD, _MAX_THREADS = 4, 256
# The vectors of shared memory in a generic kernel, which leave room for its partial sums in 16 KB.
_GENERIC_ROOM = 768


def _next_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _plan(ctx: Context, rows: int, keys: int, depth: int) -> tuple[int, int, int, int]:
    """For the fused kernel: workgroup size, threads per row, shared vectors, keys per thread."""
    threads = min(_next_power_of_two(max(ceil_div(keys, 2), 64)), _MAX_THREADS, ctx.max_workgroup)
    if not ctx.specialized:
        return ctx.max_workgroup, threads, _GENERIC_ROOM, _MAX_HELD
    # Two rows in a workgroup share its reads, but first every core needs a workgroup.
    workgroup = min(threads * (2 if rows > ctx.limits.cores else 1), ctx.max_workgroup)
    room = workgroup // threads * (keys + round_up(depth))
    return workgroup, threads, room, min(ceil_div(keys, threads), _MAX_HELD)


def _fused(
    ctx: Context, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, y: Tensor, scale: float
) -> bool:
    """Dispatch attention.comp, or give False if it does not suit these tensors."""
    sizes, depth, width = mask.sizes, q.sizes[-1], y.sizes[-1]
    keys, rows = sizes[-1], math.prod(sizes[:-2]) * ceil_div(sizes[-2], 4)
    workgroup, threads, room, held = ctx.remember("plan", lambda: _plan(ctx, rows, keys, depth))
    options = [1 << i for i in range(workgroup.bit_length())]
    threads = ctx.choose("threads", options[::-1][:4], lambda: threads)
    across = min(_next_power_of_two(ceil_div(width, 4)), threads)
    iterations, k_splits = ceil_div(keys, threads), threads // across
    loops = (held + 2) * depth + ceil_div(width, 4 * across) * (2 * keys // k_splits + 4 * k_splits)
    suits = (
        iterations <= held
        and (y.lane_dim == -1 or not y.is_texture)
        and y.sizes[:-1] == sizes[:-1]
        and workgroup // threads * (keys + round_up(depth)) <= room
        and 16 * (workgroup + room) <= ctx.limits.shared_bytes
        and loops <= ctx.max_loops
    )
    if not (keys and ctx.always("suits", suits)):
        return False
    x, k, v = (t.expand(sizes[:-2] + t.sizes[-2:]) for t in (q, k, v))
    last = len(sizes) - 1
    ctx.dispatch(
        "attention",
        ceil_div(rows, workgroup // threads),
        lanes(y, -1),
        {"x": lanes(x, -2), "k": lanes(k, -1), "v": lanes(v, -1), "mask": lanes(mask, -2)},
        {
            **row_params(sizes, range(last + 1), [last], -2),
            "threads_per_row": threads,
            "take_log": False,
            "hidden_is_zero": True,
            "depth": depth,
            "width": width,
            "across": across,
            "scale": float(scale),
        },
        loops=loops,
        WORKGROUP=workgroup,
        ROW_CACHE_VECTORS=room,
        HELD=held,
    )
    return True


def _unfused(
    ctx: Context, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, y: Tensor, scale: float
) -> None:
    sizes = mask.sizes

    def rows(label: str) -> Tensor:
        """In fp32, as PyTorch keeps them, and padded so that every row is aligned."""
        padded = ctx.scratch(label, (*sizes[:-1], round_up(sizes[-1])), "float32")
        return padded.strided(sizes, padded.strides)

    scores = multiply(
        ctx, q, k.transpose(), rows("scores"), epilogue.plain(mask, sizes, "float32", scale)
    )
    weights = softmax(ctx, scores, rows("weights"), len(sizes) - 1, hidden_is_zero=True)
    multiply(ctx, weights, v, y, epilogue.plain(Tensor.literal(None, y.dtype), y.sizes, y.dtype))


@lowers("attention")
def attention(ctx: Context, *, scale: float) -> Tensor:
    q, k, v, mask = ctx.operands()
    batch, queries, keys = broadcast(q.sizes[:-2], k.sizes[:-2]), q.sizes[-2], k.sizes[-2]
    mask = mask.expand((*batch, queries, keys))
    # Laid out like the queries, the heads merge again without a copy.
    like_queries = len(q.sizes) == len(ctx.meta.shape) and q.lane_dim == -1
    y = ctx.result(q.dim_order if like_queries else ())
    length, scores = q.sizes[-1] + v.sizes[-1], math.prod(batch) * round_up(queries) * keys
    small = length <= 2 * _SHORT or scores * length <= _FUSED_WORK * ctx.limits.cores
    fuses = ctx.choose("fused", (False, True), lambda: small and ctx.profile.fuses_attention)
    if not y.numel or (fuses and _fused(ctx, q, k, v, mask, y, scale)):
        return y
    # A band of queries at a time, so that memory does not grow as the square of the length.
    most = ctx.choose("scores", (_MAX_SCORES, _MAX_SCORES, 256), lambda: _MAX_SCORES)
    height = round_up(most // (math.prod(batch) * keys or 1) or 1)
    for start in range(0, queries, height):
        band = range(queries)[start : start + height]
        q_band, mask_band, y_band = (x.slice(len(x.sizes) - 2, band) for x in (q, mask, y))
        with ctx.iteration() as part:
            _unfused(part, q_band, k, v, mask_band, y_band, scale)
    return y

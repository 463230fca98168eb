"""Matrix products, tiled where the layout of the result allows it."""

import math

from texeltwin.accelerated.kernels.dispatch import in_eights, lanes, space
from texeltwin.accelerated.kernels.tensor import Tensor, contiguous_strides
from texeltwin.accelerated.lowering.context import Context
from texeltwin.accelerated.lowering.each import copy, each_texel
from texeltwin.accelerated.lowering.gemm import epilogue
from texeltwin.accelerated.lowering.gemm.epilogue import Epilogue
from texeltwin.accelerated.lowering.gemm.tiles import Product
from texeltwin.accelerated.lowering.gemm.tuning import dispatch_product, longest_depth
from texeltwin.accelerated.lowering.registry import lowers
from texeltwin.reference.dtypes import FLOATS, Shape
from texeltwin.reference.layout import ceil_div, round_up


def _dot_products(
    ctx: Context, x: Tensor, other: Tensor, y: Tensor, after: Epilogue, depth: int, steps: Shape
) -> None:
    """Both factors have the sizes of `y`. `steps` are their strides along the depth."""
    factors = {"x": lanes(x, y.lane_dim, steps[0]), "other": lanes(other, y.lane_dim, steps[1])}
    params = {"depth": depth, "x_k_stride": steps[0], "other_k_stride": steps[1], **after.params}
    each_texel(ctx, "matmul", y, {**factors, **after.tensors}, params, loops=depth)


def _untiled(ctx: Context, x: Tensor, other: Tensor, y: Tensor, after: Epilogue) -> None:
    rows = x.strided(y.sizes, (*x.strides[:-1], 0))
    columns = other.strided(y.sizes, (*other.strides[:-2], 0, other.strides[-1]))
    _dot_products(ctx, rows, columns, y, after, x.sizes[-1], (x.strides[-1], other.strides[-2]))


def _in_chunks(ctx: Context, x: Tensor, other: Tensor, y: Tensor, after: Epilogue) -> None:
    """Integer sums are exact, so each chunk of a long depth can be the next one's bias."""
    depth, last = x.sizes[-1], len(y.sizes) - 1
    for start in range(0, depth or 1, ctx.max_loops):
        chunk = range(depth)[start : start + ctx.max_loops]
        target = y if chunk.stop >= depth else ctx.scratch(f"sums {start}", y.sizes, y.dtype)
        _untiled(ctx, x.slice(last, chunk), other.slice(last - 1, chunk), target, after)
        after = epilogue.plain(target, y.sizes, y.dtype)


def _tiled(ctx: Context, x: Tensor, other: Tensor, y: Tensor, after: Epilogue) -> None:
    tensors = {"x": x, "y": y, **after.tensors}
    if not any(other.strides[:-2]):
        # With one right-hand matrix for all, the batches are just more rows.
        rows = math.prod(y.sizes[:-1])
        flat = {name: t.reshape((rows, t.sizes[-1])) for name, t in tensors.items()}
        if all(flat.values()):
            tensors = {name: t for name, t in flat.items() if t}
            other = other.strided(other.sizes[-2:], other.strides[-2:])
    y, depth = tensors.pop("y"), x.sizes[-1]
    by_depth = other.strides[-2] == 1 and other.strides[-1] != 1
    batches = space((*y.sizes[:-2], 1, 1), range(len(y.sizes)))
    dispatch_product(
        ctx,
        "matmul_tiled",
        Product(batches.total, y.sizes[-2], y.sizes[-1], ceil_div(depth, 4)),
        lanes(y, -1),
        {
            **{name: lanes(t, -1) for name, t in tensors.items()},
            "other": lanes(other, -2 if by_depth else -1),
        },
        {"batch_space": batches, "depth": depth, "other_by_depth": by_depth, **after.params},
        wide=in_eights(tensors["x"], -1) and in_eights(other, -1),
    )


def _split_depth(ctx: Context, x: Tensor, other: Tensor, y: Tensor, after: Epilogue) -> None:
    """Each chunk of a long depth gives fp32 sums of its own. A product with ones adds them up."""
    depth, last, length = x.sizes[-1], len(y.sizes) - 1, longest_depth(ctx)
    count, size = ceil_div(depth, length), round_up(y.numel)
    sums = ctx.scratch("chunks", (count * size,), "float32")
    strides = contiguous_strides(y.sizes)
    plain = epilogue.plain(Tensor.literal(None, "float32"), y.sizes, "float32")
    for i in range(count):
        chunk = range(depth)[i * length :][:length]
        target = sums.strided(y.sizes, strides, i * size)
        with ctx.iteration() as part:
            _tiled(part, x.slice(last, chunk), other.slice(last - 1, chunk), target, plain)
    ones = Tensor.literal(1.0, "float32").expand(y.sizes)
    _dot_products(ctx, sums.strided(y.sizes, strides), ones, y, after, count, (size, 0))


def multiply(ctx: Context, x: Tensor, other: Tensor, y: Tensor, after: Epilogue) -> Tensor:
    if not y.numel:
        return y
    batch = y.sizes[:-2]
    x, other = x.expand(batch + x.sizes[-2:]), other.expand(batch + other.sizes[-2:])
    too_long = x.sizes[-1] > ctx.max_loops
    # A tile gives each matrix a workgroup, which a great many tiny ones would leave nearly idle.
    are_tiny = math.prod(batch) >= 1024 and max(*y.sizes[-2:], x.sizes[-1] // 16) <= 4
    if x.dtype not in FLOATS:
        _in_chunks(ctx, x, other, y, after)
    elif x.sizes[-1] > longest_depth(ctx):
        _split_depth(ctx, x, other, y, after)
    elif not (too_long or ctx.choose("tuned", (True, True, True, False), lambda: not are_tiny)):
        _untiled(ctx, x, other, y, after)
    elif y.lane_dim == -2:
        transposed = Epilogue(
            {name: t.transpose() for name, t in after.tensors.items()}, after.params
        )
        _tiled(ctx, other.transpose(), x.transpose(), y.transpose(), transposed)
    elif y.lane_dim == -1 or not y.is_texture:
        _tiled(ctx, x, other, y, after)
    elif too_long:
        copy(ctx, multiply(ctx, x, other, ctx.scratch("product", y.sizes, y.dtype), after), y)
    else:
        _untiled(ctx, x, other, y, after)
    return y


@lowers("matmul")
def matmul(ctx: Context, *, alpha: float) -> Tensor:
    x, other = ctx.operand(0), ctx.operand(1, placement=ctx.profile.weight_placement)
    bias = ctx.operand(2)
    return multiply(ctx, x, other, ctx.result(), epilogue.fused(ctx, bias, alpha))

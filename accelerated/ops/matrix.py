import math

from texeltwin.accelerated.kernels.dispatch import Access, in_eights, lanes, space
from texeltwin.accelerated.kernels.tensor import Tensor, contiguous_strides
from texeltwin.accelerated.lowering.context import ANYWHERE, Step, lowers
from texeltwin.accelerated.lowering.gemm import epilogue
from texeltwin.accelerated.lowering.gemm.epilogue import Epilogue
from texeltwin.accelerated.lowering.gemm.tiles import Product
from texeltwin.accelerated.lowering.gemm.tuning import dispatch_product, longest_depth
from texeltwin.reference.dtypes import FLOATS
from texeltwin.reference.graph import Placement
from texeltwin.reference.layout import ceil_div, round_up


def _untiled(step: Step, x: Tensor, other: Tensor, y: Tensor, after: Epilogue) -> None:
    dim, depth = y.lane_dim, x.sizes[-1]
    x_jump, other_jump = x.strides[-1], other.strides[-2]
    inputs: dict[str, Tensor | Access] = {
        "x": lanes(x.strided(y.sizes, (*x.strides[:-1], 0)), dim, x_jump),
        "other": lanes(
            other.strided(y.sizes, (*other.strides[:-2], 0, other.strides[-1])), dim, other_jump
        ),
        **after.tensors,
    }
    params = {"depth": depth, "x_jump": x_jump, "other_jump": other_jump, **after.params}
    step.each("matmul", y, inputs, params, loops=depth, NORMALIZES=0)


def _in_stretches(step: Step, x: Tensor, other: Tensor, y: Tensor, after: Epilogue) -> None:
    """Integer sums are exact, so each stretch of a long depth can be the next one's bias."""
    depth, last = x.sizes[-1], len(y.sizes) - 1
    for start in range(0, depth or 1, step.max_loops):
        stretch = range(depth)[start : start + step.max_loops]
        target = y if stretch.stop >= depth else step.scratch(f"sums {start}", y.sizes, y.dtype)
        _untiled(step, x.slice(last, stretch), other.slice(last - 1, stretch), target, after)
        after = epilogue.plain(target, y.sizes, y.dtype)


def _tiled(step: Step, x: Tensor, other: Tensor, y: Tensor, after: Epilogue) -> None:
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
        step,
        "matmul_tiled",
        Product(batches[-1], y.sizes[-2], y.sizes[-1], ceil_div(depth, 4)),
        lanes(y, -1),
        {
            **{name: lanes(t, -1) for name, t in tensors.items()},
            "other": lanes(other, -2 if by_depth else -1),
        },
        {"batch_space": batches, "depth": depth, "other_by_depth": by_depth, **after.params},
        wide=in_eights(tensors["x"], -1) and in_eights(other, -1),
        NORMALIZES=0,
    )


def _split_depth(step: Step, x: Tensor, other: Tensor, y: Tensor, after: Epilogue) -> None:
    """Each stretch of a long depth gives fp32 sums of its own. A product with ones adds them up."""
    depth, last, length = x.sizes[-1], len(y.sizes) - 1, longest_depth(step)
    count, size = ceil_div(depth, length), round_up(y.numel)
    sums = step.scratch("stretches", (count * size,), "float32")
    strides = contiguous_strides(y.sizes)
    plain = epilogue.plain(Tensor.literal(None, "float32"), y.sizes, "float32")
    for i in range(count):
        stretch, target = (
            range(depth)[i * length :][:length],
            sums.strided(y.sizes, strides, i * size),
        )
        with step.again() as part:
            _tiled(part, x.slice(last, stretch), other.slice(last - 1, stretch), target, plain)
    inputs: dict[str, Tensor | Access] = {
        "x": lanes(sums.strided(y.sizes, strides), y.lane_dim, size),
        "other": Tensor.literal(1.0, "float32").expand(y.sizes),
        **after.tensors,
    }
    params = {"depth": count, "x_jump": size, "other_jump": 0, **after.params}
    step.each("matmul", y, inputs, params, loops=count, NORMALIZES=0)


def multiply(step: Step, x: Tensor, other: Tensor, y: Tensor, after: Epilogue) -> Tensor:
    if not y.numel:
        return y
    batch = y.sizes[:-2]
    x, other = x.expand(batch + x.sizes[-2:]), other.expand(batch + other.sizes[-2:])
    too_long = x.sizes[-1] > step.max_loops
    if x.dtype not in FLOATS:
        _in_stretches(step, x, other, y, after)
    elif x.sizes[-1] > longest_depth(step):
        _split_depth(step, x, other, y, after)
    elif not (too_long or step.choose("tuned", (True, True, True, False), lambda: True)):
        _untiled(step, x, other, y, after)
    elif y.lane_dim == -2:
        turned = Epilogue({name: t.transpose() for name, t in after.tensors.items()}, after.params)
        _tiled(step, other.transpose(), x.transpose(), y.transpose(), turned)
    elif y.lane_dim == -1 or not y.is_texture:
        _tiled(step, x, other, y, after)
    elif too_long:
        step.copy(multiply(step, x, other, step.scratch("product", y.sizes, y.dtype), after), y)
    else:
        _untiled(step, x, other, y, after)
    return y


@lowers("matmul")
def matmul(step: Step, *, alpha: float) -> Tensor:
    # A CPU's invocations run one after another, so each should find its weights side by side.
    place = Placement(packed_dim=1) if step.scheduler.is_cpu else ANYWHERE
    x, other, bias = step.operand(0), step.operand(1, place=place), step.operand(2)
    return multiply(step, x, other, step.result(), epilogue.fused(step, bias, alpha))

from texeltwin.accelerated.kernels.dispatch import Access, lanes, space, unit
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Step, lowers
from texeltwin.reference.dtypes import FLOATS, Shape
from texeltwin.reference.layout import ceil_div
from texeltwin.reference.op import with_size

_OUT_OF_RANGE = "an index is out of range"


def _gather(step: Step, x: Tensor, dim: int, strides: Shape, indices: Tensor, wrap: bool) -> Tensor:
    """`strides` walk x by the result's indices, and `indices` has the result's sizes."""
    y, jump = step.result(), x.strides[dim]
    varying = [d for d, stride in enumerate(indices.strides, -len(y.sizes)) if stride]
    source = x.strided(y.sizes, strides)
    inputs = {
        "x": Access(source) if y.lane_dim in varying else lanes(source, y.lane_dim, jump),
        "indices": Access(indices),
    }
    params = {"size": x.sizes[dim], "jump": jump, "wrap": wrap}
    return step.each("gather", y, inputs, params, apart=varying, failure=_OUT_OF_RANGE)


@lowers("index_select")
def index_select(step: Step, *, dim: int, wrap: bool) -> Tensor:
    x, indices = step.operands()
    spread = indices.strided(step.meta.shape, with_size((0,) * len(x.sizes), dim, *indices.strides))
    return _gather(step, x, dim, with_size(x.strides, dim, *[0] * len(indices.sizes)), spread, wrap)


@lowers("gather")
def gather(step: Step, *, dim: int) -> Tensor:
    x, indices = step.operands()
    return _gather(step, x, dim, with_size(x.strides, dim, 0), indices, wrap=False)


def _scatter(step: Step, target: Tensor, dim: int, add: bool) -> None:
    _, indices, source = step.operands()
    elements = space(indices.sizes, range(len(indices.sizes)))
    step.dispatch(
        "scatter",
        ceil_div(elements[-1], step.workgroup),
        Access(target),
        {"indices": Access(indices)} | ({"source": Access(source)} if add else {}),
        {"space": elements, "axis": unit(dim - len(target.sizes)), "size": target.sizes[dim]},
        failure=_OUT_OF_RANGE,
        ADD=int(add),
    )


@lowers("scatter")
def scatter(step: Step, *, dim: int) -> Tensor:
    """By way of a vote, so that a repeated index gives the same answer on every run."""
    x, _, source = step.operands()
    winners = step.copy(Tensor.literal(0, "int32"), step.scratch("winners", x.sizes, "int32"))
    if x.numel:
        _scatter(step, winners, dim, add=False)
    inputs = {"x": x, "source": source, "winners": winners}
    rank = len(x.sizes)
    params = {"axis": unit(dim - rank)}
    return step.each(
        "scatter_pick", step.result(x.dim_order), inputs, params, apart=range(-rank, 0)
    )


@lowers("scatter_add")
def scatter_add(step: Step, *, dim: int) -> Tensor:
    x = step.operand(0)
    wide = "float32" if x.dtype in FLOATS else "int64" if x.dtype == "int64" else "int32"
    sums = step.copy(x, step.scratch("sums", x.sizes, wide))
    if x.numel:
        _scatter(step, sums, dim, add=True)
    return step.copy(sums, step.result(x.dim_order))

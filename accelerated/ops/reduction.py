import math
from collections.abc import Sequence
from typing import Any

from texeltwin.accelerated.kernels.dispatch import Choice, index, unit
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Step, lowers
from texeltwin.accelerated.lowering.rows import over_rows
from texeltwin.reference.dtypes import FLOATS, Shape
from texeltwin.reference.layout import MAX_RANK, ceil_div

_COMBINERS = ("add", "maximum", "minimum")
# A row longer than this is first reduced in chunks, each by a workgroup of its own.
_CHUNK = 32768


def _pass(
    step: Step,
    op: str,
    x: Tensor,
    y: Tensor,
    dims: Sequence[int],
    centre: Tensor | None = None,
    dim: int | None = None,
    **settings: Any,
) -> Tensor:
    length = math.prod(x.sizes[d] for d in dims)
    params: dict[str, Any] = {
        "op": Choice(op, _COMBINERS),
        "measure": False,
        "axis": unit(dims[0] - len(x.sizes)) if dims else index(()),
        "row_size": float(length),
        "divisor": 1.0,
        "chunk_axis": index(()),
        "chunk_steps": length,
    } | settings
    inputs = {"x": x, "centre": centre or Tensor.literal(None, _wide(x))}
    passes = 2 if params["measure"] and op == "add" and not centre else 1
    return over_rows(
        step,
        "reduce",
        y,
        inputs,
        dims,
        params,
        passes=passes,
        max_steps=params["chunk_steps"],
        dim=dim,
    )


def _wide(x: Tensor) -> str:
    return "float32" if x.dtype in FLOATS else x.dtype


def reduce(
    step: Step,
    op: str,
    x: Tensor,
    y: Tensor,
    dims: Shape,
    divisor: float = 1.0,
    measure: bool = False,
) -> Tensor:
    """See reduce.comp. y has the rank of x."""
    length, rank = math.prod(x.sizes[dim] for dim in dims), len(x.sizes)
    limit = step.choose("chunk", (_CHUNK, _CHUNK, 8), lambda: _CHUNK)
    if length <= limit or rank == MAX_RANK or not y.numel:
        return _pass(step, op, x, y, dims, divisor=divisor, measure=measure)
    centre, finds = None, measure and op != "add"
    if measure:
        centre = step.scratch("centre", y.sizes, _wide(x), order=x.dim_order)
        reduce(step, op, x, centre, dims, 1.0 if finds else float(length))
    dim = x.lane_dim if -x.lane_dim <= rank else -1
    # Lanes along a reduced dim make steps of up to four elements.
    steps = length if rank + dim not in dims else length // x.sizes[dim] * ceil_div(x.sizes[dim], 4)
    chunk_steps = max(limit // 8, math.isqrt(steps))
    count = ceil_div(steps, chunk_steps)
    partials = step.scratch(
        f"partials {len(step.dispatches)}", (count, *y.sizes), "int32" if finds else _wide(x)
    )
    chunks = {"chunk_axis": unit(-1 - rank), "chunk_steps": chunk_steps, "measure": measure}
    _pass(
        step,
        op,
        x.expand((count, *x.sizes)),
        partials,
        [d + 1 for d in dims],
        centre,
        dim,
        **chunks,
    )
    _pass(step, "minimum" if finds else op, partials, y.unsqueeze(0), [0], divisor=divisor)
    return y


@lowers("sum", "mean", "var", "amax", "amin")
def combine(step: Step, *, dims: Shape, keepdim: bool, correction: float = 0) -> Tensor:
    x, name = step.operand(0), step.node.op
    kept = [dim for dim in range(len(x.sizes)) if keepdim or dim not in dims]
    y = target = step.result(tuple(kept.index(dim) for dim in x.dim_order if dim in kept))
    for dim in () if keepdim else sorted(dims):
        target = target.unsqueeze(dim)
    op = "maximum" if name.endswith("max") else "minimum" if name.endswith("min") else "add"
    count = (
        max(math.prod(x.sizes[dim] for dim in dims) - correction, 0)
        if name in ("mean", "var")
        else 1
    )
    reduce(step, op, x, target, dims, float(count), measure=name in ("var", "argmax", "argmin"))
    return y


@lowers("argmax", "argmin")
def arg_extreme(step: Step, *, dim: int, keepdim: bool) -> Tensor:
    return combine(step, dims=(dim,), keepdim=keepdim)


@lowers("cumsum")
def cumsum(step: Step, *, dim: int) -> Tensor:
    x = step.operand(0)
    y = step.result(x.dim_order)
    return over_rows(step, "cumsum", y, {"x": x}, [dim], {}, passes=2, holds=False)

import math
from typing import Any

from texeltwin.accelerated.dispatch import Choice, index, unit
from texeltwin.accelerated.ops.rows import lane_dim, over_rows
from texeltwin.accelerated.step import Step, lowers
from texeltwin.accelerated.tensor import Tensor
from texeltwin.reference.dtypes import FLOATS, Shape
from texeltwin.reference.layout import MAX_RANK, ceil_div

_COMBINERS = ("add", "maximum", "minimum")
# A row longer than this is first reduced in chunks, each by a workgroup of its own.
_CHUNK = 32768


def _with_dims(y: Tensor, dims: Shape, keepdim: bool) -> Tensor:
    for dim in () if keepdim else sorted(dims):
        y = y.unsqueeze(dim)
    return y


def _result(step: Step, x: Tensor, dims: Shape, keepdim: bool) -> Tensor:
    kept = [dim for dim in range(len(x.sizes)) if keepdim or dim not in dims]
    return step.result(tuple(kept.index(dim) for dim in x.dim_order if dim in kept))


def _scratch(step: Step, label: str, x: Tensor, dims: Shape, dtype: str) -> Tensor:
    sizes = tuple(1 if dim in dims else size for dim, size in enumerate(x.sizes))
    return step.scratch(label, sizes, dtype, order=x.dim_order)


def reduce(
    step: Step,
    op: str,
    x: Tensor,
    y: Tensor,
    dims: Shape,
    divisor: float = 1.0,
    centre: Tensor | None = None,
) -> Tensor:
    """y has x's rank. Given a centre, "add" sums squared distances and "find" gives its place."""
    find, rank = op == "find", len(x.sizes)
    inputs = {"x": x, "centre": centre or Tensor.literal(None, x.dtype)}
    params: dict[str, Any] = (
        {"axis": unit(dims[0] - rank)} if find else {"op": Choice(op, _COMBINERS)}
    )
    length = math.prod(x.sizes[dim] for dim in dims)
    limit = step.choose("chunk", (_CHUNK, _CHUNK, 8), lambda: _CHUNK)
    if length <= limit or rank == MAX_RANK or not y.numel:
        params |= {"divisor": divisor, "chunk_axis": index(()), "chunk_steps": length}
        return over_rows(step, "reduce", y, inputs, dims, params, passes=1, FIND=int(find))
    wide = "int32" if find else "float32" if x.dtype in FLOATS else x.dtype
    dim = x.lane_dim
    # Lanes along a reduced dim make steps of up to four elements.
    steps = length if rank + dim not in dims else length // x.sizes[dim] * ceil_div(x.sizes[dim], 4)
    chunk_steps = max(limit // 8, math.isqrt(steps))
    sizes = (ceil_div(steps, chunk_steps), *y.sizes)
    partials = step.scratch(f"partials {len(step.dispatches)}", sizes, wide)
    params |= {"divisor": 1.0, "chunk_axis": unit(-1 - rank), "chunk_steps": chunk_steps}
    inputs["x"] = x.expand((sizes[0], *x.sizes))
    shifted = [d + 1 for d in dims]
    dim = dim if -dim <= rank else -1
    over_rows(
        step,
        "reduce",
        partials,
        inputs,
        shifted,
        params,
        passes=1,
        max_steps=chunk_steps,
        dim=dim,
        FIND=int(find),
    )
    inputs = {"x": partials, "centre": Tensor.literal(None, wide)}
    params = {
        "op": Choice("minimum" if find else op, _COMBINERS),
        "divisor": divisor,
        "chunk_axis": index(()),
        "chunk_steps": sizes[0],
    }
    whole = y.unsqueeze(0)
    over_rows(
        step, "reduce", whole, inputs, [0], params, passes=1, dim=lane_dim(partials, whole), FIND=0
    )
    return y


@lowers("sum", "mean", "amax", "amin")
def combine(step: Step, *, dims: Shape, keepdim: bool) -> Tensor:
    x, name = step.operand(0), step.node.op
    y = _result(step, x, dims, keepdim)
    op = {"amax": "maximum", "amin": "minimum"}.get(name, "add")
    count = math.prod(x.sizes[dim] for dim in dims) if name == "mean" else 1
    reduce(step, op, x, _with_dims(y, dims, keepdim), dims, float(count))
    return y


@lowers("var")
def var(step: Step, *, dims: Shape, keepdim: bool, correction: float) -> Tensor:
    x = step.operand(0)
    count = math.prod(x.sizes[dim] for dim in dims)
    mean = reduce(step, "add", x, _scratch(step, "mean", x, dims, "float32"), dims, float(count))
    y = _result(step, x, dims, keepdim)
    reduce(
        step, "add", x, _with_dims(y, dims, keepdim), dims, float(max(count - correction, 0)), mean
    )
    return y


@lowers("argmax", "argmin")
def arg_extreme(step: Step, *, dim: int, keepdim: bool) -> Tensor:
    x, dims = step.operand(0), (dim,)
    op = "maximum" if step.node.op == "argmax" else "minimum"
    best = reduce(step, op, x, _scratch(step, "best", x, dims, x.dtype), dims)
    y = _result(step, x, dims, keepdim)
    reduce(step, "find", x, _with_dims(y, dims, keepdim), dims, centre=best)
    return y


@lowers("cumsum")
def cumsum(step: Step, *, dim: int) -> Tensor:
    x = step.operand(0)
    return over_rows(step, "cumsum", step.result(x.dim_order), {"x": x}, [dim], {}, passes=2)

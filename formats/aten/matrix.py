"""Matrix products and attention."""

import math

from texeltwin.formats.aten.elementwise import refuse_training, where
from texeltwin.formats.aten.movement import repeat_interleave, select, transpose, unsqueeze
from texeltwin.formats.aten.promotion import apply, convert
from texeltwin.formats.aten.registry import exact, rule
from texeltwin.formats.builder import Size, Symbol, Tensor, positions, scalar
from texeltwin.reference.dtypes import FLOATS, Scalar


@rule("matmul", "mm", "bmm", "mv", "dot", bias=None, alpha=1)
def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, alpha: Scalar = 1) -> Tensor:
    """alpha * a @ b + bias, where a vector counts as one row of a or one column of b."""
    if b.rank == 1:
        return select(matmul(a, unsqueeze(b, 1), bias and unsqueeze(bias, -1), alpha), -1, 0)
    if a.rank == 1:
        return select(matmul(unsqueeze(a, 0), b, bias, alpha), -2, 0)
    if alpha != 1 and a.dtype not in FLOATS:
        a, alpha = a.op("mul", convert(alpha, a.dtype)), 1
    return a.op("matmul", b, bias, alpha=alpha)


@rule("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return matmul(x, transpose(weight), bias)


@rule("addmm", "baddbmm", "addmv")
def addmm(bias: Tensor, a: Tensor, b: Tensor, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    if beta == 0:  # PyTorch then ignores the bias, even if it holds NaN.
        return matmul(a, b, None, alpha)
    scaled = bias if beta == 1 else apply("mul", bias, beta, dtype=bias.dtype)
    return matmul(a, b, scaled, alpha)


def causal_mask(q: Tensor, k: Tensor, start: Size = 0) -> Tensor:
    """True where a query may see a key, if the first query is at position `start`."""
    rows = positions(q.builder, q.size(-2))
    rows = rows if start == 0 else rows.op("add", start)
    return unsqueeze(rows, 1).op("ge", positions(q.builder, k.size(-2)))


@rule("scaled_dot_product_attention")
@exact("et_vk.sdpa.default", dropout=0.0, causal=False, grouped=False)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
    grouped: bool = False,
) -> Tensor:
    refuse_training(dropout > 0)
    if grouped:  # A single head of keys needs no copy, since it broadcasts.
        k, v = (
            x if x.shape[-3] == 1 else repeat_interleave(x, q.shape[-3] // x.shape[-3], -3)
            for x in (k, v)
        )
    if mask and mask.dtype == "bool":
        mask = where(mask, scalar(q.builder, 0.0, q.dtype), -math.inf)
    if causal:
        mask = where(causal_mask(q, k), mask or scalar(q.builder, 0.0, q.dtype), -math.inf)
    if scale is None:
        width = q.size(-1)
        if isinstance(width, Symbol):
            q, scale = apply("mul", q, scalar(q.builder, width, "float32").op("rsqrt")), 1.0
        else:
            scale = max(width, 1) ** -0.5
    return q.op("attention", k, v, mask and mask.to(q.dtype), scale=scale)

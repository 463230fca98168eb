"""Common ops that PyTorch would decompose. They need rules, as files are read without PyTorch."""

from texeltwin.formats.aten.elementwise import where
from texeltwin.formats.aten.movement import cat, chunk, repeats, reshape, sliced
from texeltwin.formats.aten.promotion import apply, wide
from texeltwin.formats.aten.registry import rule
from texeltwin.formats.builder import Tensor
from texeltwin.reference.dtypes import Scalar


@rule("elu")
def elu(x: Tensor, alpha: Scalar = 1, scale: Scalar = 1, input_scale: Scalar = 1) -> Tensor:
    y = x.to(wide(x.dtype))
    below = apply("mul", apply("mul", y, input_scale).op("expm1"), alpha * scale)
    return where(y.op("gt", 0), apply("mul", y, scale), below).to(x.dtype)


@rule("prelu")
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    slopes = reshape(weight, [-1, *[1] * (x.rank - 2)] if x.rank else [])
    return where(x.op("gt", 0), x, x.op("mul", slopes))


@rule("softplus")
def softplus(x: Tensor, beta: Scalar = 1, threshold: Scalar = 20) -> Tensor:
    y = x.to(wide(x.dtype))
    scaled = apply("mul", y, beta)
    soft = apply("div", scaled.op("exp").op("log1p"), beta)
    return where(apply("gt", scaled, threshold), y, soft).to(x.dtype)


@rule("mish")
def mish(x: Tensor) -> Tensor:
    y = x.to(wide(x.dtype))
    return y.op("mul", softplus(y).op("tanh")).to(x.dtype)


@rule("diff")
def diff(
    x: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    x = cat([piece for piece in (prepend, x, append) if piece], dim) if n else x
    for _ in repeats(min(n, x.shape[x.dim(dim)])):
        x = sliced(x, dim, 1).op("ne" if x.dtype == "bool" else "sub", sliced(x, dim, 0, -1))
    return x


@rule("glu")
def glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = chunk(x.to(wide(x.dtype)), 2, dim)
    return value.op("mul", gate.op("sigmoid")).to(x.dtype)

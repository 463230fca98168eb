import math

from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Step, lowers
from texeltwin.accelerated.lowering.rows import over_rows


def softmax(
    step: Step, x: Tensor, y: Tensor, dim: int, take_log: bool = False, hidden_is_zero: bool = False
) -> Tensor:
    params = {"take_log": take_log, "hidden_is_zero": hidden_is_zero}
    return over_rows(step, "softmax", y, {"x": x}, [dim], params, passes=3)


@lowers("softmax", "log_softmax")
def either_softmax(step: Step, *, dim: int) -> Tensor:
    x = step.operand(0)
    return softmax(step, x, step.result(x.dim_order), dim, take_log=step.node.op == "log_softmax")


@lowers("layer_norm", "rms_norm")
def norm(step: Step, *, rank: int, eps: float) -> Tensor:
    x, weight, *bias = step.operands()
    inputs = {"x": x, "weight": weight, "bias": bias[0] if bias else Tensor.literal(None, x.dtype)}
    params = {
        "centred": step.node.op == "layer_norm",
        "row_size": math.prod(x.sizes[-rank:]),
        "eps": float(eps),
    }
    dims = range(len(x.sizes))[-rank:]
    return over_rows(step, "norm", step.result(x.dim_order), inputs, dims, params, passes=3)


def per_channel(vector: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """A vector, or an absent one, broadcast along dim 1."""
    stride = vector.strides[0] if vector.sizes else 0
    return vector.strided(sizes, [stride * (dim == 1) for dim in range(len(sizes))])


@lowers("batch_norm")
def batch_norm(step: Step, *, eps: float) -> Tensor:
    x, *vectors = step.operands()
    inputs = {
        name: per_channel(v, x.sizes)
        for name, v in zip(("weight", "bias", "mean", "variance"), vectors)
    }
    return step.each(
        "batch_norm", step.result(x.dim_order), {"x": x, **inputs}, {"eps": float(eps)}
    )

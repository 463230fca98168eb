from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Step, lowers
from texeltwin.reference.dtypes import Shape


@lowers("full")
def full(step: Step, *, shape: Shape, dtype: str) -> Tensor:
    return step.copy(step.operand(0), step.result())


@lowers("arange")
def arange(step: Step, /, **attrs: float) -> Tensor:
    dtype = step.meta.dtype
    inputs = {
        "start": Tensor.literal(attrs["start"], dtype),
        "increment": Tensor.literal(attrs["step"], dtype),
    }
    return step.each("arange", step.result(), inputs, apart=[-1])

from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Step, lowers
from texeltwin.reference.graph import Placement

# A weight's rows are a product's columns, which its kernel reads four at a time.
_ROWS_FASTEST = Placement(packed_dim=1)


@lowers("dequantize")
def dequantize(step: Step, *, encoding: str) -> Tensor:
    inputs = {
        name: step.operand(i, place=_ROWS_FASTEST)
        for i, name in enumerate(("codes", "scales", "zeros"))
    }
    params = {
        "group_size": step.meta.shape[1] // inputs["scales"].sizes[1],
        "nibbles": encoding.endswith("4"),
        "signed_nibbles": encoding == "int4",
    }
    return step.each("dequantize", step.result((1, 0)), inputs, params, apart=[-1])

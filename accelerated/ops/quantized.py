"""Expands quantized weights."""

from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Context
from texeltwin.accelerated.lowering.each import each_texel
from texeltwin.accelerated.lowering.registry import lowers
from texeltwin.reference.graph import Placement

# A weight's rows are a product's columns, which its kernel reads four at a time.
_ROWS_FASTEST = Placement(packed_dim=1)


@lowers("dequantize")
def dequantize(ctx: Context, *, encoding: str) -> Tensor:
    inputs = {
        name: ctx.operand(i, placement=_ROWS_FASTEST)
        for i, name in enumerate(("codes", "scales", "zeros"))
    }
    params = {
        "group_size": ctx.meta.shape[1] // inputs["scales"].sizes[1],
        "nibbles": encoding.endswith("4"),
        "signed_nibbles": encoding == "int4",
    }
    return each_texel(ctx, "dequantize", ctx.result((1, 0)), inputs, params, per_lane=[-1])

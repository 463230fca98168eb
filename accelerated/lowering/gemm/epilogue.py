"""The operands and parameters of epilogue.glsl, from the nodes fused after a product."""

from typing import Any, NamedTuple, cast

import numpy as np

from texeltwin.accelerated.kernels.dispatch import Choice
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Constant, Context
from texeltwin.reference.dtypes import Shape
from texeltwin.reference.graph import Node
from texeltwin.reference.op import EpilogueStage
from texeltwin.reference.ops import OPS
from texeltwin.reference.ops.elementwise import ACTIVATIONS

_ACTIVATIONS = ("none", *ACTIVATIONS)


class Epilogue(NamedTuple):
    # Each has the sizes of the result.
    tensors: dict[str, Tensor]
    params: dict[str, Any]


def plain(bias: Tensor, sizes: Shape, dtype: str, alpha: float = 1) -> Epilogue:
    """`alpha * sums + bias`, into a result of these sizes and this dtype."""
    tensors = {"bias": bias.expand(sizes), "residual": Tensor.literal(None, dtype).expand(sizes)}
    params = {
        "scaled": alpha != 1,
        "alpha": float(alpha),
        "activation": Choice("none", _ACTIVATIONS),
        "first_argument": 0.0,
        "second_argument": 0.0,
    }
    return Epilogue(tensors, params)


def _folded(ctx: Context, node: Node) -> Tensor:
    """A batch norm as a row of scales and a row of shifts.

    Scaling the sums, and not the weights, rounds no weight and so keeps fp16 within its bound.
    """

    def fold() -> Any:
        weight, bias, mean, variance = (
            ctx.constants[str(x)].astype(np.float32) for x in node.inputs[1:]
        )
        with np.errstate(all="ignore"):
            scale = weight / np.sqrt(variance + np.float32(node.attrs["eps"]))
            return np.stack([scale, bias - mean * scale])

    key = ("folded", node.output)
    return ctx.constant(Constant(key, node.output, fold, ctx.profile.image_placement))


def fused(ctx: Context, bias: Tensor, alpha: float = 1) -> Epilogue:
    """The epilogue that also computes the nodes fused after this one."""
    sizes, dtype = ctx.meta
    tensors, params = plain(bias, sizes, dtype, alpha)
    if EpilogueStage.NORM in OPS[ctx.node.op].epilogue:
        tensors["scale"] = tensors["shift"] = Tensor.literal(None, "float32").expand(sizes)
    for before, node in zip(ctx.nodes, ctx.nodes[1:]):
        if OPS[node.op].fuses_as is EpilogueStage.NORM:
            rows = _folded(ctx, node)
            for i, name in enumerate(("scale", "shift")):
                row = rows.strided(rows.sizes[1:], rows.strides[1:], i * rows.strides[0])
                tensors[name] = row.along_channels(sizes)
        elif OPS[node.op].fuses_as is EpilogueStage.RESIDUAL:
            residual = ctx.operand(1 - node.inputs.index(before.output), node)
            tensors["residual"] = residual.expand(sizes)
        else:
            params["activation"] = Choice(node.op, _ACTIVATIONS)
            for name, number in zip(("first_argument", "second_argument"), node.inputs[1:]):
                params[name] = float(cast(float, number))
    return Epilogue(tensors, params)

"""The operands and parameters of epilogue.glsl, from the nodes fused after a product."""

from typing import Any, NamedTuple

import numpy as np

from texeltwin.accelerated.kernels.dispatch import Choice
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Step
from texeltwin.accelerated.ops.normalization import per_channel
from texeltwin.reference.dtypes import Shape
from texeltwin.reference.graph import Node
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


def _folded(step: Step, node: Node) -> Tensor:
    """A batch norm as a row of scales and a row of shifts.

    Scaling the sums, and not the weights, rounds no weight and so keeps fp16 within its bound.
    """

    def fold() -> Any:
        constants = step.scheduler.graph.constants
        weight, bias, mean, variance = (
            constants[str(x)].astype(np.float32) for x in node.inputs[1:]
        )
        with np.errstate(all="ignore"):
            scale = weight / np.sqrt(variance + np.float32(node.attrs["eps"]))
            return np.stack([scale, bias - mean * scale])

    place = step.scheduler.placements.quickest_to_read
    return step.scheduler.constant(("folded", node.output), node.output, fold, place)


def fused(step: Step, bias: Tensor, alpha: float = 1) -> Epilogue:
    sizes, dtype = step.meta
    tensors, params = plain(bias, sizes, dtype, alpha)
    if step.node.op == "convolution":
        tensors["scale"] = tensors["shift"] = Tensor.literal(None, "float32").expand(sizes)
    for before, node in zip(step.nodes, step.nodes[1:]):
        if node.op == "batch_norm":
            rows = _folded(step, node)
            for i, name in enumerate(("scale", "shift")):
                tensors[name] = per_channel(
                    rows.strided(rows.sizes[1:], rows.strides[1:], i * rows.strides[0]), sizes
                )
        elif node.op == "add":
            tensors["residual"] = step.operand(1 - node.inputs.index(before.output), node).expand(
                sizes
            )
        else:
            params["activation"] = Choice(node.op, _ACTIVATIONS)
            params.update(zip(("first_argument", "second_argument"), map(float, node.inputs[1:])))  # type: ignore[arg-type]
    return Epilogue(tensors, params)

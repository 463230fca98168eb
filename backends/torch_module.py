"""A graph as the PyTorch module that someone would have written, in the graph's own dtypes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from texeltwin.backends.torch import KERNELS, aten, pad_amounts
from texeltwin.reference.graph import Graph, Metas, Node
from texeltwin.reference.interpreter import Values, literal, walk


def _index_select(x: Tensor, index: Tensor, dim: int, wrap: bool) -> Any:
    if wrap:
        return aten.index(x, [*[None] * dim, index])
    return x.index_select(dim, index if index.ndim == 1 else index.flatten())


# In place of those that the torch backend spells out for accuracy's sake.
_KERNELS: dict[str, Callable[..., Any]] = {
    **KERNELS,
    "attention": aten.scaled_dot_product_attention,
    "constant_pad_nd": lambda x, fill, **ends: torch.constant_pad_nd(x, pad_amounts(**ends), fill),
    "div_trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "index_select": _index_select,
    "layer_norm": lambda x, weight, bias, rank, eps: functional.layer_norm(
        x, x.shape[-rank:], weight, bias, eps
    ),
    "max_pool2d": lambda x, kernel, **window: functional.max_pool2d(x, kernel, **window),
    "upsample_bilinear2d": lambda x, size, scales, align_corners: aten.upsample_bilinear2d(
        x, size, align_corners, *scales
    ),
    "upsample_nearest2d": lambda x, size, scales: aten.upsample_nearest2d(x, size, *scales),
}
# These take plain numbers after one tensor. Any other op gets a number as a tensor of rank 0.
_WITH_NUMBERS: dict[str, Callable[..., Any]] = {"leaky_relu": functional.leaky_relu} | {
    op: _KERNELS[op] for op in ("add", "sub", "mul", "div", "pow", "clamp", "constant_pad_nd")
}


def _evaluate(node: Node, metas: Metas, values: Values[Tensor]) -> Tensor:
    operands: list[Any] = [
        (metas[x] if isinstance(metas[x], int) else values[x]) if isinstance(x, str) else x
        for x in node.inputs
    ]
    plain = node.op in _WITH_NUMBERS and not any(isinstance(x, Tensor) for x in operands[1:])
    working = node.working_dtype(metas)
    for i, x in enumerate(operands):
        if x is not None and not isinstance(x, Tensor):
            number = literal(x, working).item()
            as_is = plain and i > 0
            operands[i] = number if as_is else torch.tensor(number, dtype=getattr(torch, working))
    kernel = (_WITH_NUMBERS if plain else _KERNELS)[node.op]
    result: Tensor = kernel(*operands, **node.attrs_in(metas))
    shape, dtype = metas[node.output].shape, getattr(torch, metas[node.output].dtype)
    # Only where needed, since each would be one more node in an exported program.
    result = result if result.shape == shape else result.reshape(shape)
    return result if result.dtype == dtype else result.to(dtype)


class GraphModule(torch.nn.Module):
    """For a graph without state or integer inputs."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph
        for i, array in enumerate(graph.constants.values()):
            self.register_buffer(f"constant{i}", torch.from_numpy(array.copy()))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        graph = self._graph
        values: Values[Tensor] = Values(graph, inputs, lambda x: x)  # type: ignore[arg-type, return-value]
        values.update({x: getattr(self, f"constant{i}") for i, x in enumerate(graph.constants)})
        metas = graph.infer([tuple(x.shape) for x in inputs])
        return tuple(walk(graph, metas, values, _evaluate)[0])

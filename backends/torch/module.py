"""A graph as the PyTorch module that someone would have written, in the graph's own dtypes.

It reads every size from its tensors, so that it can be exported with dynamic shapes.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from texeltwin.backends.support import Support
from texeltwin.backends.torch import KERNELS, aten, pad_amounts
from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.errors import LimitError
from texeltwin.reference.graph import Graph, Node
from texeltwin.reference.inputs import IntInput
from texeltwin.reference.interpreter import literal
from texeltwin.reference.ops.symbolic import sym_formula
from texeltwin.reference.protocol import Arguments, Options


def _index_select(x: Tensor, index: Tensor, dim: int, wrap: bool) -> Any:
    if wrap:
        return aten.index(x, [*[None] * dim, index])
    if index.ndim != 1 and (dim, x.ndim) == (0, 2):
        return functional.embedding(index, x)
    shape = x.shape[:dim] + index.shape + x.shape[dim + 1 :]
    picked = x.index_select(dim, index.flatten())
    return picked if index.ndim == 1 else picked.reshape(shape)


def _matmul(a: Tensor, b: Tensor, bias: Tensor | None, alpha: float) -> Any:
    if a.ndim == b.ndim == 2 and bias is not None:
        return torch.addmm(bias, a, b, alpha=alpha)
    if a.ndim == b.ndim == 3 and a.shape[0] == b.shape[0] and bias is None and alpha == 1:
        return torch.bmm(a, b)
    return KERNELS["matmul"](a, b, bias, alpha)


def _pool(function: Callable[..., Any]) -> Callable[..., Any]:
    """People leave out a stride that is the kernel's size."""
    return lambda x, kernel, stride, **rest: function(
        x, kernel, [] if stride == kernel else stride, **rest
    )


def _upsample(op: Any) -> Callable[..., Any]:
    def call(x: Tensor, size: Shape, scales: Sequence[float | None], **rest: bool) -> Any:
        if x.ndim == 3:
            return call(x[None], size, scales, **rest)[0]
        if not any(scales):
            return op.vec(x, size, *rest.values(), None)
        if all(scales) and size == tuple(int(n * s) for n, s in zip(x.shape[2:], scales)):  # type: ignore[operator]
            return op.vec(x, None, *rest.values(), scales)
        return op.default(x, size, *rest.values(), *scales)

    return call


# In place of those that the torch backend spells out for accuracy's sake.
_KERNELS: dict[str, Callable[..., Any]] = {
    **KERNELS,
    "arange": lambda start, end, step, dtype: torch.arange(
        start, end, step, dtype=getattr(torch, dtype)
    ),
    "attention": aten.scaled_dot_product_attention,
    "avg_pool2d": _pool(
        lambda *args, divisor, **rest: aten.avg_pool2d(*args, divisor_override=divisor, **rest)
    ),
    "batch_norm": lambda x, weight, bias, mean, var, eps: functional.batch_norm(
        x, mean, var, weight, bias, eps=eps
    ),
    "constant_pad_nd": lambda x, fill, **ends: torch.constant_pad_nd(x, pad_amounts(**ends), fill),
    "dequantize": lambda codes, *rest, **attrs: KERNELS["dequantize"](
        codes, *rest, **attrs
    ).flatten(1),
    "div_trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "full": lambda fill, shape, dtype: torch.full(shape, fill, dtype=getattr(torch, dtype)),
    "gather": lambda x, index, dim: x.gather(dim, index),
    "index_select": _index_select,
    "layer_norm": lambda x, weight, bias, rank, eps: functional.layer_norm(
        x, x.shape[-rank:], weight, bias, eps
    ),
    "matmul": _matmul,
    "max_pool2d": _pool(aten.max_pool2d),
    "max_pool2d_indices": _pool(
        lambda *args, **rest: aten.max_pool2d_with_indices(*args, **rest)[1]
    ),
    # As Python's indexing spells an open end.
    "slice": lambda x, end, **rest: aten.slice(x, end=sys.maxsize if end is None else end, **rest),
    "upsample_bilinear2d": _upsample(aten.upsample_bilinear2d),
    "upsample_nearest2d": _upsample(aten.upsample_nearest2d),
}
_NUMBERS_TOO = "add sub mul div pow eq ne lt le gt ge clamp constant_pad_nd"
# These take plain numbers after one tensor. Any other op gets a number as a tensor of rank 0.
_WITH_NUMBERS: dict[str, Callable[..., Any]] = {"leaky_relu": functional.leaky_relu} | {
    op: _KERNELS[op] for op in _NUMBERS_TOO.split()
}
_INTEGER_KERNELS: dict[str, Callable[..., Any]] = {
    "sym_size": lambda x, dim: x.shape[dim],
    "item": lambda x, index, low, high, example: _item(x.flatten(), index, low, high),
    "sym_formula": sym_formula,  # Export fixes the sizes that it reads, or else refuses.
    "sym_min": torch.sym_min,
    "sym_max": torch.sym_max,
    **{f"sym_{x}": getattr(operator, x) for x in ("add", "sub", "mul", "floordiv", "mod")},
}


def _item(x: Tensor, index: int, low: int, high: int) -> Any:
    value = x[index].item()
    for within in (value >= low, value <= high):
        torch._check(within)  # type: ignore[no-untyped-call]
    return value


def as_tensors(arguments: Arguments) -> list[Tensor]:
    """An integer goes as a tensor of one element: ExecuTorch takes no plain one that varies."""
    return [
        torch.tensor([x], dtype=torch.int32) if isinstance(x, int) else torch.from_numpy(x.copy())
        for x in arguments
    ]


class GraphModule(torch.nn.Module):
    """For a graph without state. It takes `as_tensors` of the arguments."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph
        for i, array in enumerate(graph.constants.values()):
            self.register_buffer(f"constant{i}", torch.from_numpy(array.copy()))

    def _evaluate(self, node: Node, values: dict[str, Any]) -> Any:
        operands: list[Any] = [values[x] if isinstance(x, str) else x for x in node.inputs]
        if node.op in _INTEGER_KERNELS:
            return _INTEGER_KERNELS[node.op](*operands, **node.attrs)
        metas = self._graph.bounds
        plain = node.op in _WITH_NUMBERS and not any(isinstance(x, Tensor) for x in operands[1:])
        working = node.working_dtype(metas)
        for i, x in enumerate(operands):
            if x is not None and not isinstance(x, Tensor):
                number = x if isinstance(node.inputs[i], str) else literal(x, working).item()
                as_is = (plain and i > 0) or len(operands) == 1  # The latter is a fill value.
                dtype = getattr(torch, working)
                operands[i] = number if as_is else torch.tensor(number, dtype=dtype)
        result = (_WITH_NUMBERS if plain else _KERNELS)[node.op](*operands, **node.attrs_in(values))
        dtype = getattr(torch, metas[node.output].dtype)
        # Only where needed, since it would be one more node in an exported program.
        return result if result.dtype == dtype else result.to(dtype)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        graph = self._graph
        values = {x: getattr(self, f"constant{i}") for i, x in enumerate(graph.constants)}
        for x, given in zip(graph.inputs, inputs):
            values[x.name] = _item(given, 0, x.low, x.high) if isinstance(x, IntInput) else given
        for node in graph.nodes:
            values[node.output] = self._evaluate(node, values)
        return tuple(values[x] for x in graph.outputs)


class EagerProgram:
    def __init__(self, graph: Graph) -> None:
        self._module = GraphModule(graph)

    def run(self, arguments: Arguments) -> list[Array]:
        try:
            return [x.numpy().copy() for x in self._module(*as_tensors(arguments))]
        except (RuntimeError, IndexError) as error:
            # It lacks some kernels, and invalid data has no true result.
            raise LimitError(str(error)) from None

    def reset(self) -> None:
        pass

    def close(self) -> None:
        pass


class EagerBackend:
    """The witness for a finding in ExecuTorch, which stands only if this one passes its case."""

    description = f"eager PyTorch {torch.__version__}"
    support = Support(state=False, forks=True)

    def compile(self, graph: Graph, options: Options) -> EagerProgram:
        return EagerProgram(graph)

    def close(self) -> None:
        pass

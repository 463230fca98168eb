"""Eager PyTorch as a backend. It shares the shape rules with the reference, but no arithmetic.

Each node computes in float64 and is stored in its own dtype. PyTorch's narrower kernels miss the
reference's bounds here and there, which would bury any real disagreement.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from texeltwin.reference.dtypes import FLOATS, Array, Shape
from texeltwin.reference.errors import DataError, LimitError
from texeltwin.reference.graph import Graph, Metas, Node
from texeltwin.reference.interpreter import Values, walk
from texeltwin.reference.protocol import Arguments, Options

aten = torch.ops.aten
# Each takes a core op's operands by position and its attributes by name.
KERNELS: dict[str, Callable[..., Any]] = {}
# Their answers depend on how fp32 rounds a quotient or a step.
_DEFINED_IN_FP32 = ("div_trunc", "upsample_bilinear2d")


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    KERNELS[function.__name__.lstrip("_")] = function
    return function


_NAMESAKES = (
    "abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor "
    "ceil clamp clone cos cosh div eq erf exp exp2 expm1 floor floor_divide fmod ge gt isinf isnan "
    "le log log10 log1p log2 lt maximum minimum mul ne neg pow reciprocal relu remainder round "
    "rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc where "
    "argmax argmin flip log_softmax permute reshape select softmax unsqueeze"
)
KERNELS |= {name: getattr(torch, name) for name in _NAMESAKES.split()}
KERNELS |= {
    name: getattr(functional, name) for name in ("gelu", "hardsigmoid", "hardswish", "silu")
}
KERNELS |= {
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "leaky_relu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "cast": lambda x, dtype: x.to(getattr(torch, dtype)),
    "full": lambda fill, shape, dtype: fill.expand(shape),
    "arange": lambda start, end, step, dtype: torch.arange(start, end, step, dtype=_widest(dtype)),
    "expand": lambda x, shape: x.expand(shape),
    "slice": lambda x, **window: aten.slice(x, **window),
    # Its result takes the strides of x, even those of windows that overlap.
    "slice_scatter": lambda x, source, **window: x.contiguous().slice_scatter(source, **window),
    "unfold": lambda x, dim, size, step: x.unfold(dim, size, step),
    "cat": lambda *pieces, dim: torch.cat(pieces, dim),
    "cumsum": lambda x, dim: x.cumsum(dim, dtype=x.dtype),
    "gather": lambda x, index, dim: x.gather(dim, index.long()),
    "scatter": lambda x, index, source, dim: x.scatter(dim, index.long(), source),
    "scatter_add": lambda x, index, source, dim: x.scatter_add(dim, index.long(), source),
    "rms_norm": lambda x, weight, rank, eps: torch.rms_norm(x, x.shape[-rank:], weight, eps),
    "batch_norm": lambda x, weight, bias, mean, var, eps: torch.native_batch_norm(
        x, weight, bias, mean, var, False, 0.0, eps
    )[0],
    "convolution": aten.convolution,
    "adaptive_avg_pool2d": lambda x, size: functional.adaptive_avg_pool2d(x, size),
    "max_pool2d": lambda x, **window: _max_pool(x, **window)[0],
    "max_pool2d_indices": lambda x, **window: _max_pool(x, **window)[1],
}


def _widest(dtype: str) -> torch.dtype:
    return torch.float64 if dtype.startswith("float") else torch.int64


def _reduce(function: Any, x: Tensor, *, dims: Shape, keepdim: bool, **attrs: Any) -> Any:
    """To PyTorch, no dims means all of them. To a graph it means none."""
    if not dims:
        x, dims, keepdim = x[None], (0,), False
    return function(x, dims, keepdim=keepdim, **attrs)


for _name in ("sum", "mean", "var", "amax", "amin"):
    KERNELS[_name] = functools.partial(_reduce, getattr(torch, _name))


@kernel
def _div_trunc(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point() or not a.is_signed():
        return torch.div(a, b, rounding_mode="trunc")
    # The lowest integer over -1 would kill the process.
    return torch.where(b == -1, -a, torch.div(a, b.masked_fill(b == -1, 1), rounding_mode="trunc"))


@kernel
def _constant_pad_nd(x: Tensor, fill: Tensor, before: Shape, after: Shape) -> Tensor:
    amounts = [side for pair in zip(before[::-1], after[::-1]) for side in pair]
    return torch.constant_pad_nd(x, amounts, fill.to(x.dtype).item())


@kernel
def _index_select(x: Tensor, index: Tensor, dim: int, wrap: bool) -> Tensor:
    size, flat = x.shape[dim], index.flatten()
    # PyTorch checks no index when the result is empty, so they are looked up on their own.
    places = torch.arange(size)
    flat = places[flat] if wrap else places.index_select(0, flat)
    return x.index_select(dim, flat).reshape(x.shape[:dim] + index.shape + x.shape[dim + 1 :])


@kernel
def _matmul(a: Tensor, b: Tensor, bias: Tensor | None, alpha: float) -> Tensor:
    product = a @ b if alpha == 1 else alpha * (a @ b)
    return product if bias is None else torch.add(product, bias)


@kernel
def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Any:
    # The fused kernel does not broadcast every batch dim.
    return aten._scaled_dot_product_attention_math(q, k, v, mask, scale=scale)[0]


@kernel
def _layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, rank: int, eps: float
) -> Tensor:
    # torch.layer_norm scales before it subtracts the mean, so an exact zero comes out as 1e-17.
    centred = x - x.mean(tuple(range(-rank, 0)), keepdim=True)
    result = torch.rms_norm(centred, x.shape[-rank:], weight, eps)
    return result if bias is None else result + bias


def _max_pool(x: Tensor, kernel: Shape, **window: Any) -> Any:
    return aten.max_pool2d_with_indices(_batched(x), kernel, **window)


@kernel
def _avg_pool2d(x: Tensor, kernel: Shape, divisor: int | None, **window: Any) -> Any:
    return aten.avg_pool2d(x, kernel, divisor_override=divisor, **window)


def _batched(x: Tensor) -> Tensor:
    """[planes, 1, height, width], since PyTorch lets only the batch be empty."""
    return x.reshape(math.prod(x.shape[:-2]), 1, *x.shape[-2:])


@kernel
def _upsample_nearest2d(x: Tensor, size: Shape, scales: tuple[float | None, ...]) -> Any:
    # PyTorch has no kernel for most integers, so it picks the places of the elements instead.
    places = torch.arange(x.shape[-2] * x.shape[-1], dtype=torch.float32).view(1, 1, *x.shape[-2:])
    return x.flatten(-2)[..., aten.upsample_nearest2d(places, size, *scales).long()]


@kernel
def _upsample_bilinear2d(
    x: Tensor, size: Shape, scales: tuple[float | None, ...], align_corners: bool
) -> Any:
    return aten.upsample_bilinear2d(_batched(x), size, align_corners, *scales)


@kernel
def _grid_sampler_2d(x: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Any:
    return functional.grid_sample(x, grid, mode, padding, align_corners)


@kernel
def _dequantize(codes: Tensor, scales: Tensor, zeros: Tensor | None, encoding: str) -> Tensor:
    if encoding.endswith("4"):
        codes = codes.view(torch.int8) if encoding == "int4" else codes
        codes = torch.stack([(codes << 4) >> 4, codes >> 4], -1).flatten(1)
    levels = codes.double().reshape(*scales.shape, codes.shape[1] // scales.shape[1])
    return (levels if zeros is None else levels - zeros[..., None]) * scales[..., None]


def _operand(x: Any, node: Node, metas: Metas, values: Values[Tensor]) -> Tensor | None:
    if x is None:
        return None
    if isinstance(x, str) and not isinstance(metas[x], int):
        tensor = values[x]
    else:
        number, dtype = metas[x] if isinstance(x, str) else x, node.working_dtype(metas)
        wide = torch.tensor(number, dtype=_widest(type(number).__name__))
        # A graph's numbers keep fp32 precision beside fp16.
        tensor = wide.to(torch.float32 if dtype in FLOATS else getattr(torch, dtype))
    if not tensor.is_floating_point():
        return tensor
    return tensor.float() if node.op in _DEFINED_IN_FP32 else tensor.double()


def _evaluate(node: Node, metas: Metas, values: Values[Tensor]) -> Tensor:
    operands = [_operand(x, node, metas, values) for x in node.inputs]
    shape, dtype = metas[node.output]
    try:
        result: Tensor = KERNELS[node.op](*operands, **node.attrs_in(metas))
    except (RuntimeError, IndexError) as error:
        about_data = ("out of range", "out of bounds", "ZeroDivisionError")
        kind = DataError if any(part in str(error) for part in about_data) else LimitError
        raise kind(f"{node.label}: PyTorch says: {error}") from None
    return result.reshape(shape).to(getattr(torch, dtype))


def _tensor(array: Array) -> Tensor:
    # A copy, because PyTorch takes neither negative strides nor read-only memory.
    return torch.from_numpy(array.copy())


class TorchProgram:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._constants = {name: _tensor(array) for name, array in graph.constants.items()}
        self._state: dict[str, Tensor] = {}

    def run(self, arguments: Arguments) -> list[Array]:
        values = Values(self._graph, arguments, _tensor, self._constants | self._state)
        outputs, self._state = walk(self._graph, self._graph.infer(arguments), values, _evaluate)
        return [x.numpy().copy() for x in outputs]

    def reset(self) -> None:
        self._state = {}

    def close(self) -> None:
        self._constants, self._state = {}, {}


class TorchBackend:
    description = f"PyTorch {torch.__version__} on the CPU"

    def compile(self, graph: Graph, options: Options) -> TorchProgram:
        """PyTorch says that it lacks a kernel for some dtype only when the program runs."""
        return TorchProgram(graph)

    def close(self) -> None:
        pass

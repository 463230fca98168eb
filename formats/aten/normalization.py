"""Softmax and the norms."""

import numpy as np

from texeltwin.formats.aten.creation import full
from texeltwin.formats.aten.elementwise import refuse_training
from texeltwin.formats.aten.movement import flatten, reshape, reshape_as, unflatten
from texeltwin.formats.aten.reduction import along, mean, var
from texeltwin.formats.aten.registry import Ints, Sizes, exact, first_result, rule
from texeltwin.formats.builder import Size, Tensor


@rule("softmax.int", op="softmax")
@rule("log_softmax.int", op="log_softmax")
def _softmax(x: Tensor, dim: int, dtype: str | None = None, *, op: str) -> Tensor:
    return along(op, x.to(dtype), dim)


@rule("_softmax", op="softmax")
@rule("_log_softmax", op="log_softmax")
def _softmax_kernel(x: Tensor, dim: int, half_to_float: bool = False, *, op: str) -> Tensor:
    return _softmax(x, dim, "float32" if half_to_float else None, op=op)


def _norm(op: str, x: Tensor, *vectors: Tensor | None, **attrs: object) -> Tensor:
    """Add a norm, in fp32 if an fp16 input comes with fp32 parameters."""
    mixed = any(vector and vector.dtype != x.dtype for vector in vectors)
    dtype = "float32" if mixed else x.dtype
    operands = (operand and operand.to(dtype) for operand in (x, *vectors))
    return x.builder.op(op, *operands, **attrs).to(x.dtype)


def _statistics(x: Tensor, dims: Ints, eps: float, keepdim: bool) -> list[Tensor]:
    """The mean and the reciprocal deviation, which the native norms also give."""
    deviation = var(x.to("float32"), dims, 0, keepdim).op("add", eps).op("rsqrt")
    return [mean(x, dims, keepdim), deviation.to(x.dtype)]


@rule("layer_norm")
def layer_norm(
    x: Tensor,
    shape: Sizes,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _norm("layer_norm", x, weight, bias, rank=len(shape), eps=eps)


@rule("native_layer_norm")
def native_layer_norm(
    x: Tensor, shape: Sizes, weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    statistics = _statistics(x, range(-len(shape), 0), eps, keepdim=True)
    return [layer_norm(x, shape, weight, bias, eps), *statistics]


@rule("rms_norm")
def rms_norm(
    x: Tensor, shape: Sizes, weight: Tensor | None = None, eps: float = float(np.finfo("f4").eps)
) -> Tensor:
    return _norm("rms_norm", x, weight, rank=len(shape), eps=eps)


@exact("et_vk.rms_norm.default")
def rms_norm_of_rows(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(x, x.shape[-1:], weight, eps)


def _by_group(x: Tensor, groups: Size) -> Tensor:
    return flatten(unflatten(x, 1, [groups, x.size(1) // groups]), 2)


@rule("group_norm")
def group_norm(
    x: Tensor,
    groups: Size,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    grouped = _by_group(x.to("float32"), groups)
    result = reshape_as(grouped.op("layer_norm", None, None, rank=1, eps=eps), x)
    for op, vector in (("mul", weight), ("add", bias)):
        if vector:
            result = result.op(op, reshape(vector.to("float32"), [x.size(1), *[1] * (x.rank - 2)]))
    return result.to(x.dtype)


@rule("native_group_norm")
def native_group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    _batch: Size,
    _channels: Size,
    _plane: Size,
    groups: int,
    eps: float,
) -> list[Tensor]:
    statistics = _statistics(_by_group(x, groups), [2], eps, keepdim=False)
    return [group_norm(x, groups, weight, bias, eps), *statistics]


@rule("native_batch_norm")
@rule("_native_batch_norm_legit_no_training", training=False)
@rule("_native_batch_norm_legit.no_stats", centre=None, variance=None)
@rule("_native_batch_norm_legit_functional", functional=True)
def native_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    centre: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    *,
    functional: bool = False,
) -> list[Tensor]:
    if centre is None or variance is None:
        # Without running statistics, even a module in eval mode uses those of the batch.
        dims, exact_x = [0, *range(2, x.rank)], x.to("float32")
        centre, variance = mean(exact_x, dims), var(exact_x, dims, 0)
        result = native_batch_norm(x, weight, bias, centre, variance, False, momentum, eps)[0]
        return [result, *_statistics(x, dims, eps, keepdim=False)]
    refuse_training(training)
    weight = weight or full(x.builder, centre.sizes, 1.0, centre.dtype)
    bias = bias or full(x.builder, centre.sizes, 0.0, centre.dtype)
    unused = full(x.builder, (0,), 0.0, centre.dtype)
    result = x if 0 in x.sizes else _norm("batch_norm", x, weight, bias, centre, variance, eps=eps)
    # The functional form also gives the running statistics afterwards.
    return [result, unused, unused, *([centre, variance] if functional else [])]


batch_norm = rule("batch_norm")(first_result(native_batch_norm))


@rule("instance_norm")
def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    centre: Tensor | None,
    variance: Tensor | None,
    own_statistics: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    if centre is None:
        return group_norm(x, x.size(1), weight, bias, eps)
    return batch_norm(x, weight, bias, centre, variance, own_statistics, momentum, eps)

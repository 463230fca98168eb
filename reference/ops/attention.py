"""Attention, with its scores and weights in fp32."""

import numpy as np

from texeltwin.reference.dtypes import FLOATS, Array
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.op import Meta, declare, error_of, fp32
from texeltwin.reference.ops.matrix import matmul, matmul_shape
from texeltwin.reference.ops.normalization import softmax


def _attention_shape(q: Meta, k: Meta, v: Meta, mask: Meta | None, *, scale: float) -> Meta:
    """softmax(scale * q @ k.T + mask) @ v. A row that the mask hides completely gives zeros."""
    keys = Meta((*k.shape[:-2], *k.shape[:-3:-1]), k.dtype)
    return matmul_shape(matmul_shape(q, keys, mask, alpha=scale), v, None, alpha=1)


def _fully_masked(scores: Array) -> Array:
    return np.asarray((scores == -np.inf).all(-1, keepdims=True))


def attention(q: Array, k: Array, v: Array, mask: Array | None, *, scale: float) -> Array:
    scores = matmul(q, k.mT, mask, alpha=scale)
    return np.asarray(np.where(_fully_masked(scores), 0.0, softmax(scores, dim=-1)) @ v)


def _attention_bound(
    result: Array, q: Estimate, k: Estimate, v: Estimate, mask: Estimate | None, *, scale: float
) -> Array:
    scores = fp32("matmul", q, Estimate(k.value.mT, k.error.mT, k.given), mask, alpha=scale)
    weights = fp32("softmax", scores, dim=-1)
    weights = Estimate(np.where(_fully_masked(scores.value), 0.0, weights.value), weights.error)
    return error_of(fp32("matmul", weights, v, None, alpha=1), result)


declare(
    "attention",
    FLOATS,
    _attention_shape,
    attention,
    _attention_bound,
    terms=lambda q, k, *_, **__: max(k.shape[-2:]),
    is_product=True,
)

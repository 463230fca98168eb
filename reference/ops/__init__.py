"""Importing this package fills the registry, one module per family of ops."""

from texeltwin.reference.op import OPS
from texeltwin.reference.ops import (  # noqa: F401
    attention,
    convolution,
    creation,
    elementwise,
    indexing,
    matrix,
    movement,
    normalization,
    pooling,
    quantized,
    reduction,
    sampling,
)
from texeltwin.reference.ops.symbolic import INTEGER_OPS

__all__ = ["INTEGER_OPS", "OPS"]

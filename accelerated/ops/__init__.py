"""Importing this package fills the registry of lowerings, one module per family of ops."""

from texeltwin.accelerated.ops import (  # noqa: F401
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

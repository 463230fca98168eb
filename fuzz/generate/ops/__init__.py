"""Importing this package fills the registry of generators, one module per family of ops."""

from texeltwin.fuzz.generate.ops import (  # noqa: F401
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

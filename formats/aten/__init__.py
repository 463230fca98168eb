"""Rules that rewrite ATen and ExecuTorch calls as core ops, one module per family.

None of this imports PyTorch: `torch.export` and the ExecuTorch files feed the same rules.
"""

from texeltwin.formats.aten import (  # noqa: F401
    composite,
    convolution,
    creation,
    elementwise,
    executorch,
    indexing,
    matrix,
    movement,
    normalization,
    pooling,
    python,
    quantized,
    reduction,
    sampling,
    symbolic,
    writes,
)
from texeltwin.formats.aten.registry import RULES, call, find

__all__ = ["RULES", "call", "find"]

"""Rules that rewrite ATen and ExecuTorch calls as core ops, one module per family.

None of this imports PyTorch: `torch.export` and the ExecuTorch files feed the same rules.
"""

from texeltwin.formats.aten.registry import RULES, call, find
from texeltwin.reference.op import import_families

import_families(__name__, __path__)

__all__ = ["RULES", "call", "find"]

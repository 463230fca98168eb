"""Importing this package fills the registry, one module per family of ops."""

from texeltwin.reference.op import OPS, import_families
from texeltwin.reference.ops.symbolic import INTEGER_OPS

import_families(__name__, __path__)

__all__ = ["INTEGER_OPS", "OPS"]

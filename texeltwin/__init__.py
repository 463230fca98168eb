"""A differential test harness for Vulkan tensor backends."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from texeltwin.backends.model import Model as Model
    from texeltwin.backends.model import compile as compile  # noqa: A004
    from texeltwin.formats.load import load as load
    from texeltwin.formats.torch_export import from_torch as from_torch
    from texeltwin.fuzz.check import check as check
    from texeltwin.fuzz.check_layout import check_layout as check_layout
    from texeltwin.fuzz.mismatch import Mismatch as Mismatch
    from texeltwin.reference import Error as Error
    from texeltwin.reference import Graph as Graph

# Imported on first use, so that the command line starts without NumPy, Vulkan or PyTorch.
_HOMES = {
    "Error": "reference",
    "Graph": "reference",
    "Mismatch": "fuzz.mismatch",
    "Model": "backends.model",
    "check": "fuzz.check",
    "check_layout": "fuzz.check_layout",
    "compile": "backends.model",
    "from_torch": "formats.torch_export",
    "load": "formats.load",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'texeltwin' has no attribute {name!r}")
    return getattr(importlib.import_module(f"texeltwin.{_HOMES[name]}"), name)

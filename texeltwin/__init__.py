"""A differential test harness for Vulkan tensor backends."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from texeltwin import strategies as strategies
    from texeltwin.backends.model import Model as Model
    from texeltwin.backends.model import compile as compile  # noqa: A004
    from texeltwin.backends.support import Support as Support
    from texeltwin.formats.case import Case as Case
    from texeltwin.formats.load import load as load
    from texeltwin.formats.torch.export import from_torch as from_torch
    from texeltwin.fuzz.checks.agree import assert_agrees as assert_agrees
    from texeltwin.fuzz.checks.layout import check_layout as check_layout
    from texeltwin.fuzz.checks.mismatch import Mismatch as Mismatch
    from texeltwin.fuzz.checks.model.check import check as check
    from texeltwin.fuzz.checks.shader.binding import Binding as Binding
    from texeltwin.fuzz.checks.shader.binding import whcn as whcn
    from texeltwin.fuzz.checks.shader.check import check_shader as check_shader
    from texeltwin.reference import Arithmetic as Arithmetic
    from texeltwin.reference import Backend as Backend
    from texeltwin.reference import DataError as DataError
    from texeltwin.reference import Error as Error
    from texeltwin.reference import Graph as Graph
    from texeltwin.reference import LimitError as LimitError
    from texeltwin.reference import Options as Options
    from texeltwin.reference import Program as Program
    from texeltwin.reference import UnsupportedError as UnsupportedError

# Imported on first use, so that the command line starts without NumPy, Vulkan or PyTorch.
_HOMES = {
    "Arithmetic": "reference",
    "Backend": "reference",
    "Binding": "fuzz.checks.shader.binding",
    "Case": "formats.case",
    "DataError": "reference",
    "Error": "reference",
    "Graph": "reference",
    "LimitError": "reference",
    "Mismatch": "fuzz.checks.mismatch",
    "Model": "backends.model",
    "Options": "reference",
    "Program": "reference",
    "Support": "backends.support",
    "UnsupportedError": "reference",
    "assert_agrees": "fuzz.checks.agree",
    "check": "fuzz.checks.model.check",
    "check_layout": "fuzz.checks.layout",
    "check_shader": "fuzz.checks.shader.check",
    "compile": "backends.model",
    "from_torch": "formats.torch.export",
    "load": "formats.load",
    "whcn": "fuzz.checks.shader.binding",
}
__all__ = [*_HOMES, "strategies"]


def __getattr__(name: str) -> Any:
    if name == "strategies":
        return importlib.import_module("texeltwin.strategies")
    if name not in _HOMES:
        raise AttributeError(f"module 'texeltwin' has no attribute {name!r}")
    return getattr(importlib.import_module(f"texeltwin.{_HOMES[name]}"), name)

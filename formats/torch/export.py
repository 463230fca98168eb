"""Graphs from PyTorch, through `torch.export`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from texeltwin.formats.export_guards import saved_guards, small_size_guards, unchecked_size_guards
from texeltwin.formats.torch.later_calls import check_later_calls
from texeltwin.formats.torch.program import convert
from texeltwin.formats.torch.small_sizes import widened_guards
from texeltwin.formats.torch.trace import Example, trace
from texeltwin.reference.errors import Error
from texeltwin.reference.graph import Graph


def from_torch(
    module: ExportedProgram | Callable[..., Any],
    args: Any = (),
    dynamic_shapes: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
) -> Graph:
    """The graph of a module, a function or an exported program. See docs/pytorch.md."""
    if isinstance(module, ExportedProgram):
        return _of_program(module)
    module = _as_module(module)
    args = tuple(args) if isinstance(args, list | tuple) else (args,)
    given = args, dict(kwargs or {})
    example = Example(*pytree.tree_map_only((torch.Tensor, np.ndarray), _own_copy, given))
    traced = trace(module, example, dynamic_shapes)
    if traced.assigned:
        check_later_calls(traced)
    graph = traced.graph
    guards = [*traced.guards, *small_size_guards(graph.inputs, traced.least_size)]
    guards = widened_guards(traced, guards, may_run=True)
    return replace(graph, guards=(*guards, *graph.guards))


def _of_program(program: ExportedProgram) -> Graph:
    converted = convert(program)
    graph = converted.graph
    # A program that was loaded from a file has its guards only as text.
    saved = [] if converted.knows_guards else saved_guards(program._guards_code, converted.names)
    declared = {str(symbol) for symbol, x in program.range_constraints.items() if x.lower < 2}
    small = unchecked_size_guards(graph.inputs, declared)
    guards = *converted.guards, *saved, *small, *graph.guards
    return replace(graph, guards=tuple(dict.fromkeys(guards)))


def _as_module(function: Any) -> torch.nn.Module:
    if isinstance(function, torch.nn.Module):
        return function
    if not callable(function):
        kind = type(function).__name__
        raise Error(f"expected a module, function or ExportedProgram, not {kind}")
    module = torch.nn.Module()
    # Export needs a signature, which PyTorch's own functions lack.
    module.forward = (lambda *x: function(*x)) if inspect.isbuiltin(function) else function
    return module


def _own_copy(x: Any) -> torch.Tensor:
    """A copy of an argument. Export would take a tensor that is passed twice for one input."""
    return x.detach().clone() if isinstance(x, torch.Tensor) else torch.from_numpy(x.copy())

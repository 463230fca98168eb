"""Graphs from PyTorch, through `torch.export`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from texeltwin.formats.torch.decompose import needs_functionalizing
from texeltwin.formats.torch.fx import Converter
from texeltwin.reference.errors import Error, UnsupportedError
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
        program = module
    else:
        program = _export(module, args, dict(kwargs or {}), dynamic_shapes)
    if any(map(needs_functionalizing, program.graph.nodes)):
        with _reported("removing mutation from the program"):
            program = program.run_decompositions({})
    return _convert(program)


@contextlib.contextmanager
def _reported(step: str) -> Iterator[None]:
    """Tracing runs the user's code, so it can raise anything."""
    try:
        yield
    except Exception as error:
        raise Error(f"{step} failed: {error}") from error


def _own_copy(x: Any) -> torch.Tensor:
    """Export would take one tensor that is passed twice for one input."""
    return x.detach().clone() if isinstance(x, torch.Tensor) else torch.from_numpy(x.copy())


def _export(module: Any, args: Any, kwargs: dict[str, Any], dynamic_shapes: Any) -> ExportedProgram:
    if not callable(module):
        raise Error(f"expected a module, function or ExportedProgram, not {type(module).__name__}")
    if not isinstance(module, torch.nn.Module):
        function, module = module, torch.nn.Module()
        # Export needs a signature, which PyTorch's own functions lack.
        module.forward = (lambda *x: function(*x)) if inspect.isbuiltin(function) else function
    args = tuple(args) if isinstance(args, list | tuple) else (args,)
    args, kwargs = pytree.tree_map_only((torch.Tensor, np.ndarray), _own_copy, (args, kwargs))
    with _reported("torch.export"):
        return torch.export.export(
            module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
        )


def _convert(program: ExportedProgram) -> Graph:
    converter = Converter(program.range_constraints)
    signature = program.graph_signature
    placeholders = program.graph.find_nodes(op="placeholder")
    # Export writes names in lower case.
    call = program.module_call_graph[0].signature
    spellings = {name.lower(): name for name in (call and call.forward_arg_names) or ()}
    values: dict[str, Any] = {}
    for spec, node in zip(signature.input_specs, placeholders):
        if spec.kind is InputKind.USER_INPUT:
            example = node.meta.get("val")
            varies = isinstance(example, torch.Tensor | torch.SymInt)
            name = spellings.get(node.name, node.name)
            values[node.name] = converter.input(name, example) if varies else example
    written = {spec.target for spec in signature.output_specs}
    tensors = {**program.state_dict, **program.constants}
    states = {}
    for spec, node in zip(signature.input_specs, placeholders):
        if spec.kind is InputKind.USER_INPUT:
            continue
        tensor = tensors.get(spec.target or "")
        if spec.target is None or not isinstance(tensor, torch.Tensor):
            raise UnsupportedError(f"{node.name} is a {spec.kind.name.lower()}, not a tensor")
        if spec.target in written:
            values[node.name] = states[spec.target] = converter.state(tensor, spec.target)
        else:
            values[node.name] = converter.constant(tensor, spec.target) if node.users else None
    results = converter.run(program.graph_module, [values[node.name] for node in placeholders])
    outputs, mutated = [], []
    for output, result in zip(signature.output_specs, results):
        if output.kind is OutputKind.USER_INPUT_MUTATION:
            mutated.append(result)
        elif output.target in states:
            converter.builder.update(states[output.target], result)
        else:
            outputs.append(result)
    return converter.finish([*outputs, *mutated])

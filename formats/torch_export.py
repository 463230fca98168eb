"""Graphs from PyTorch, through `torch.export`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from texeltwin.formats.torch_decompose import needs_functionalizing
from texeltwin.formats.torch_fx import Converter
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
        program = program.run_decompositions({})
    return _convert(program)


def _export(module: Any, args: Any, kwargs: dict[str, Any], dynamic_shapes: Any) -> ExportedProgram:
    if not callable(module):
        raise Error(f"expected a module, function or ExportedProgram, not {type(module).__name__}")
    if not isinstance(module, torch.nn.Module):
        function, module = module, torch.nn.Module()
        module.forward = function
    args = tuple(args) if isinstance(args, list | tuple) else (args,)
    # Export would take one tensor passed twice for one input.
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), (args, kwargs))
    try:
        return torch.export.export(
            module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
        )
    except Exception as error:
        raise Error(f"torch.export failed: {error}") from error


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

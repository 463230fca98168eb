"""The graph of an `ExportedProgram`. Modules, and the archives that need PyTorch, come this way."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from texeltwin.formats.torch.fx import Converter
from texeltwin.formats.torch.sizes import small_sizes_allowed
from texeltwin.formats.torch.writes import (
    Functionalized,
    UnusualWriteError,
    autocasts,
    has_undeclared_view,
)
from texeltwin.reference.errors import Error, UnsupportedError
from texeltwin.reference.graph import Graph, Guard
from texeltwin.reference.rewrite import without_unread_states

# In place of a placeholder: an argument that `forward` writes, which is one more output.
_ARGUMENT: Any = object()


@dataclass(frozen=True)
class Converted:
    # The graph has only the guards that its own nodes need.
    graph: Graph
    # The guards that tracing recorded. A program that was loaded from a file does not know them.
    guards: list[Guard]
    knows_guards: bool
    # By placeholder, in order, the name of each argument. Those that vary are the graph's inputs.
    names: Mapping[str, str]


def _stored(program: ExportedProgram) -> dict[fx.Node, tuple[str, torch.Tensor]]:
    """The path and data of each placeholder that is not an argument."""
    tensors, stored = {**program.state_dict, **program.constants}, {}
    placeholders = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(program.graph_signature.input_specs, placeholders):
        if spec.kind is not InputKind.USER_INPUT:
            tensor = tensors.get(spec.target or "")
            if spec.target is None or not isinstance(tensor, torch.Tensor):
                raise UnsupportedError(f"{node.name} is a {spec.kind.name.lower()}, not a tensor")
            stored[node] = spec.target, tensor
    return stored


def _functionalized(program: ExportedProgram) -> Functionalized:
    """The program without writes in place. A buffer and an attribute may name the same tensor."""
    stored = {node: x for node, x in _stored(program).items() if node.users and x[1].numel()}
    by_storage: dict[Any, list[fx.Node]] = {}
    same = {}
    for node, (_, tensor) in stored.items():
        group = by_storage.setdefault(tensor.untyped_storage(), [])
        if earlier := next((x for x in group if tensor.is_set_to(stored[x][1])), None):
            same[node] = earlier
        else:
            group.append(node)
    result = Functionalized(program.graph_module, same)
    updated = {spec.target for spec in program.graph_signature.output_specs}
    for group in (group for group in by_storage.values() if len(group) > 1):
        if any(x in result.written or stored[x][0] in updated for x in group):
            paths = " and ".join(stored[x][0] for x in group)
            raise UnsupportedError(f"{paths} share memory that forward writes")
    return result


def _without_writes(program: ExportedProgram) -> tuple[ExportedProgram, Functionalized]:
    """Remove writes in place. PyTorch's pass comes last: it is slow, and misses some views."""
    try:
        functional = _functionalized(program)
        if not autocasts(program.graph_module):
            return program, functional
        if functional.writes_undeclared_view:
            raise UnsupportedError("with autocast, a write through einsum or dropout would be lost")
    except UnusualWriteError:
        if has_undeclared_view(program.graph_module):
            raise
    try:
        program = program.run_decompositions({})
    except Exception as error:
        raise Error(f"removing writes in place and autocast blocks failed: {error}") from error
    return program, _functionalized(program)


@small_sizes_allowed()
def convert(program: ExportedProgram, renamed: Mapping[str, str] = {}) -> Converted:
    """The program's graph. `renamed` renames inputs, by placeholder, and weights, by path."""
    program, functional = _without_writes(program)
    converter = Converter(program.range_constraints)
    placeholders, stored = program.graph.find_nodes(op="placeholder"), _stored(program)
    # Export writes names in lower case.
    call = program.module_call_graph[0].signature
    spellings = {name.lower(): name for name in (call and call.forward_arg_names) or ()}
    values: dict[fx.Node, Any] = {}
    names = {}
    for node in (node for node in placeholders if node not in stored):
        example = node.meta.get("val")
        varies = isinstance(example, torch.Tensor | torch.SymInt)
        names[node.name] = name = renamed.get(node.name) or spellings.get(node.name, node.name)
        values[node] = converter.input(name, example) if varies else example
    # For each result, the placeholder whose next value it is, if any.
    by_target = {path: node for node, (path, _) in stored.items()}
    targets = [
        *(
            by_target.get(x.target or "")
            if x.kind is not OutputKind.USER_INPUT_MUTATION
            else _ARGUMENT
            for x in program.graph_signature.output_specs
        ),
        *(node if node in stored else _ARGUMENT for node in functional.written),
    ]
    for node, (path, tensor) in stored.items():
        declare = converter.state if node in targets else converter.constant
        values[node] = (
            declare(tensor, renamed.get(path, path)) if node.users or node in targets else None
        )
    given = [values[x] for x in placeholders]
    results = list(zip(targets, converter.run(functional.module, given)))
    for target, result in results:
        if target in stored:
            converter.builder.update(values[target], result)
    outputs = [x for kind in (None, _ARGUMENT) for target, x in results if target is kind]
    graph = without_unread_states(converter.finish(outputs))
    return Converted(graph, converter.sizes.guards(), converter.sizes.knows_guards, names)

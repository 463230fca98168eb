"""Tries a module at sizes 0 and 1, where `torch.export` records no guards or needless ones.

Many models take a short cut for one token or an empty batch, and it gives the same answer.
"""

import contextlib
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch
from torch.utils import _pytree as pytree

from texeltwin.formats.export_guards import narrowing_guards, small_size_guards
from texeltwin.formats.torch.trace import Call, Traced, quietly, trace
from texeltwin.formats.torch.trials import agree, graph_outputs, restored, run_eagerly, varied
from texeltwin.reference.dtypes import Shape
from texeltwin.reference.errors import Error
from texeltwin.reference.graph import MAX_NUMEL, Graph, Guard
from texeltwin.reference.inputs import Dim, Input, IntInput, check_sizes
from texeltwin.reference.op import Meta

# The most elements in all the tensors of a trial run, lest a small file take hours to import.
_MAX_ELEMENTS = MAX_NUMEL


def _dims(graph: Graph) -> list[tuple[str, int, Dim]]:
    tensors = [x for x in graph.inputs if isinstance(x, Input)]
    return [(x.name, i, d) for x in tensors for i, d in enumerate(x.dims) if isinstance(d, Dim)]


def _small_values(graph: Graph) -> list[tuple[str, int]]:
    """Each symbol, with each value at which it or one of its dims is 0 or 1."""
    pairs = ((d.symbol, n - min(d.offset, 0)) for _, _, d in _dims(graph) for n in (0, 1))
    return list(dict.fromkeys(pairs))


def _cut(graph: Graph, call: Call, values: Mapping[str, int]) -> Call:
    """The call with its tensors cut down, so that these symbols have these values."""
    cut = dict(call)
    for name, axis, dim in _dims(graph):
        if dim.symbol in values:
            size = values[dim.symbol] * dim.scale + dim.offset
            cut[name] = cut[name][(slice(None),) * axis + (slice(size),)].clone()
    return cut


def _sizes(graph: Graph, call: Call) -> list[Shape | int]:
    given = [call[x.name] for x in graph.inputs]
    return [x if isinstance(x, int) else tuple(x.shape) for x in given]


def _breaks(graph: Graph, guards: Sequence[Guard], call: Call) -> bool:
    """Whether the call is within the inputs' ranges, but not within the guards."""
    try:
        metas = check_sizes(graph.inputs, _sizes(graph, call))
    except Error:
        return False
    try:
        return not all(guard.holds(metas) for guard in guards)
    except Error:
        return True


def _agrees_when_empty(traced: Traced, call: Call) -> bool:
    """Whether an eager run agrees with the graph. With no data, that says as much as a trace."""
    tensors = [x for x in call.values() if isinstance(x, torch.Tensor)]
    if traced.graph.states or any(x.numel() for x in tensors):
        return False
    with contextlib.suppress(Exception), restored(traced.module):  # Its code can raise anything.
        results = pytree.tree_leaves(run_eagerly(traced.module, traced.example_of(call)))
        wanted = [torch.as_tensor(x).numpy() for x in results if x is not None]
        return agree(graph_outputs(traced.graph, [call]), [wanted])
    return False


def _same_path(traced: Traced, symbols: Collection[str], call: Call, may_run: bool) -> list[str]:
    """The conditions for taking the same branches as this call. Empty if the graph is wrong."""
    graph, shapes = traced.graph, torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    fixed = [f"{x.name} == {call[x.name]}" for x in graph.inputs if isinstance(x, IntInput)]
    free: dict[str, list[int]] = {}
    for name, axis, dim in _dims(graph):
        if dim.symbol in symbols:
            fixed.append(f"{name}.shape[{axis}] == {call[name].shape[axis]}")
        else:
            free.setdefault(name, []).append(axis)
    if may_run and not free and _agrees_when_empty(traced, call):
        return fixed
    for name, axes in free.items():
        shapes[call[name]] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    try:
        metas = graph.infer(_sizes(graph, call))  # This often fails at size 0, and spares a trace.
        made = (metas[node.output] for node in graph.nodes)
        if sum(math.prod(x.shape) for x in made if isinstance(x, Meta)) > _MAX_ELEMENTS:
            return []
        with quietly():
            example = traced.example_of(call)
            other = trace(traced.module, example, shapes if free else None, traced.names)
        calls = [*varied(call), call]
        if not agree(graph_outputs(graph, calls), graph_outputs(other.graph, calls)):
            return []
    except Error:
        return []
    guards = [
        *narrowing_guards(other.graph.inputs, graph.inputs),
        *small_size_guards(other.graph.inputs, other.least_size),
        *other.guards,
    ]
    return list(dict.fromkeys([*fixed, *(guard.condition for guard in guards)]))


def widened_guards(traced: Traced, guards: Sequence[Guard], *, may_run: bool) -> list[Guard]:
    """The guards, but letting through the sizes 0 and 1 at which the graph is right all the same.

    Without `may_run`, the module is only traced.
    """
    graph, widened = traced.graph, list(guards)

    def admit(values: Mapping[str, int]) -> bool:
        call = _cut(graph, traced.call, values)
        if not _breaks(graph, widened, call):
            return False
        if path := _same_path(traced, values, call, may_run):
            other = " and ".join(f"({condition})" for condition in path)
            widened[:] = [replace(x, condition=f"({x.condition}) or {other}") for x in widened]
        return bool(path)

    admitted = [(symbol, n) for symbol, n in _small_values(graph) if admit({symbol: n})]
    # Each of those traces may in turn have ruled out size 1 for the other symbols.
    ones = [(symbol, n) for symbol, n in admitted if n]
    for count in range(2, len(ones) + 1):
        for together in itertools.combinations(ones, count):
            admit(dict(together))
    return widened

"""Trial runs of a module and of its graphs, for what one trace cannot tell."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from texeltwin.formats.importer import REPLACED
from texeltwin.formats.torch.state import Snapshot
from texeltwin.formats.torch.trace import Call, Example, quietly
from texeltwin.reference.dtypes import Array
from texeltwin.reference.estimate import finite_size
from texeltwin.reference.graph import Graph
from texeltwin.reference.inputs import as_arguments
from texeltwin.reference.interpreter import run

# As shares of an output's largest element. The reference rounds once in each node.
_TOLERANCES = {"float32": 1e-5, "float16": 1e-2}


def varied(call: Call) -> list[Call]:
    """The call with other data, since an example of zeros or a mask of ones hides a difference."""
    generator = torch.Generator().manual_seed(0)

    def drawn(scale: float, keeps_integers: bool) -> Call:
        def draw(x: torch.Tensor) -> torch.Tensor:
            if x.is_floating_point():
                return (torch.randn(x.shape, generator=generator) * scale).to(x.dtype)
            return x if keeps_integers else torch.zeros_like(x)

        return dict(pytree.tree_map_only(torch.Tensor, draw, call))

    return [drawn(1, True), drawn(1000, True), drawn(1, False)]


def graph_outputs(graph: Graph, calls: Sequence[Call]) -> list[list[Array]]:
    state, results = {x.name: x.start for x in graph.states}, []
    for call in calls:
        given = as_arguments(graph.inputs, [call[x.name] for x in graph.inputs], [*REPLACED])
        outputs, state = run(graph, given, state)
        results.append(outputs)
    return results


def run_eagerly(module: torch.nn.Module, example: Example) -> Any:
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, tuple(example))
    with torch.no_grad(), quietly():
        return module(*args, **kwargs)


@contextlib.contextmanager
def restored(module: torch.nn.Module) -> Iterator[Snapshot]:
    """A context for eager runs, which undoes their assignments and their writes to buffers."""
    before = Snapshot(module)
    buffers = [(x, x.data, x.detach().clone()) for x in before.tensors if not x.requires_grad]
    try:
        yield before
    finally:
        before.restore()
        for tensor, data, values in buffers:
            tensor.data = data
            if not torch.equal(data, values):
                data.copy_(values)


def _close(got: Array, want: Array) -> bool:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if want.dtype.name not in _TOLERANCES:
        return np.array_equal(got, want)
    slack = _TOLERANCES[want.dtype.name] * float(finite_size(want).max(initial=0))
    return np.allclose(got, want, 0, slack, equal_nan=True)


def agree(first: Sequence[list[Array]], second: Sequence[list[Array]]) -> bool:
    """Whether two series of runs gave the same outputs."""
    return all(len(a) == len(b) and all(map(_close, a, b)) for a, b in zip(first, second))

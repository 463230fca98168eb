"""Writes a graph as one delegate blob in a minimal .pte, which ExecuTorch's own runtime loads."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np

from texeltwin.formats.executorch.flat import ALIGNMENT, Record
from texeltwin.formats.executorch.schemas import PROGRAM
from texeltwin.formats.executorch.write_vulkan import VulkanWriter
from texeltwin.formats.executorch.write_xnnpack import XnnpackWriter
from texeltwin.reference.errors import Error, UnsupportedError
from texeltwin.reference.graph import Graph, Node
from texeltwin.reference.inputs import Dim, IntInput
from texeltwin.reference.layout import round_up
from texeltwin.reference.op import Meta
from texeltwin.reference.rewrite import in_precision


class _Writer(Protocol):
    def add(self, node: Node) -> None: ...

    def finish(self) -> bytes: ...


_WRITERS: dict[str, tuple[str, Callable[[Graph], _Writer]]] = {
    "vulkan": ("VulkanBackend", VulkanWriter),
    "xnnpack": ("XnnpackBackend", XnnpackWriter),
}


def _with_own_outputs(graph: Graph) -> Graph:
    """A delegate writes each output, so an input, a constant or a repeat has to be copied."""
    free, outputs, copies = {node.output for node in graph.nodes}, [], []
    for position, name in enumerate(graph.outputs):
        outputs.append(name if name in free else f"{name}:output{position}")
        copies += [Node("clone", (name,), outputs[-1])] * (name not in free)
        free.discard(name)
    return replace(graph, nodes=(*graph.nodes, *copies), outputs=(*outputs,)) if copies else graph


def to_blob(graph: Graph, delegate: str) -> bytes:
    """For "vulkan" or "xnnpack". An UnsupportedError lists what the format cannot express."""
    if delegate not in _WRITERS:
        raise Error(f"the delegate must be {' or '.join(_WRITERS)}, not {delegate!r}")
    if graph.states or any(isinstance(x, IntInput) for x in graph.inputs):
        raise UnsupportedError(f"a {delegate} blob is written without state or integer inputs")
    graph = _with_own_outputs(in_precision(graph, None))
    writer, lacking = _WRITERS[delegate][1](graph), []
    for node in graph.nodes:
        try:
            writer.add(node)
        except UnsupportedError as error:
            lacking.append(f"{node.op}: {error}")
    if lacking:
        lines = "\n  ".join(dict.fromkeys(lacking))
        raise UnsupportedError(f"a {delegate} blob cannot express:\n  {lines}")
    return writer.finish()


def _tensor(meta: Meta, offset: int, dynamic: bool) -> Record:
    high, low = divmod(offset, 2**32)
    return Record(
        kind="Tensor",
        dtype=meta.dtype,
        sizes=meta.shape,
        dim_order=range(len(meta.shape)),
        allocation=Record(arena=1, offset_low=low, offset_high=high),
        dynamic=dynamic,
    )


def to_pte(graph: Graph, delegate: str) -> bytes:
    """A program whose `forward` is one call of `to_blob(graph, delegate)`."""
    blob, count = to_blob(graph, delegate), len(graph.inputs)
    metas = [graph.bounds[name] for name in (*(x.name for x in graph.inputs), *graph.outputs)]
    dims = (dim for x in graph.inputs if not isinstance(x, IntInput) for dim in x.dims)
    dynamic = any(isinstance(dim, Dim) for dim in dims)
    # XNNPACK reads a vector's length past the end of a tensor.
    sizes = (math.prod(x.shape) * np.dtype(x.dtype).itemsize + ALIGNMENT for x in metas)
    *offsets, total = itertools.accumulate((round_up(x, ALIGNMENT) for x in sizes), initial=0)
    ends = {"inputs": range(count), "outputs": range(count, len(metas))}
    call = Record(kind="Delegate", index=0, args=range(len(metas)))
    plan = Record(
        name="forward",
        values=[Record(value=_tensor(x, at, dynamic)) for x, at in zip(metas, offsets)],
        chains=[Record(steps=[Record(value=call)], **ends)],
        operators=[],
        delegates=[Record(id=_WRITERS[delegate][0], blob=Record(index=0), specs=[])],
        # Arena 0 is reserved.
        arena_sizes=[0, total],
        **ends,
    )
    return PROGRAM.encode(
        Record(
            plans=[plan],
            inline_blobs=[Record(value=blob)],
            # The runtime wants a table of constants, even if it holds only its dummy entry.
            segments=[Record(offset=0, size=0)],
            constants=Record(segment=0, offsets=[0]),
        )
    )

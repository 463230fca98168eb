"""Writes a graph as one delegate blob in a minimal .pte, which ExecuTorch's own runtime loads."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np

from texeltwin.formats.executorch.blob import is_dynamic
from texeltwin.formats.executorch.flat import ALIGNMENT, Record
from texeltwin.formats.executorch.schemas import PROGRAM
from texeltwin.formats.executorch.write_vulkan import INTEGER, VulkanWriter
from texeltwin.formats.executorch.write_xnnpack import XnnpackWriter
from texeltwin.reference.errors import Error, UnsupportedError
from texeltwin.reference.graph import Graph, Node
from texeltwin.reference.layout import round_up
from texeltwin.reference.op import Meta
from texeltwin.reference.rewrite import in_precision


class _Writer(Protocol):
    def add(self, node: Node) -> None: ...

    def finish(self) -> bytes: ...


# Without it, the Vulkan delegate need not follow a resize.
DYNAMIC_OPTION = "require_dynamic_shapes"
_WRITERS: dict[str, tuple[str, Callable[[Graph, bool], _Writer]]] = {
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


def to_blob(graph: Graph, delegate: str, as_exporter: bool = False) -> bytes:
    """For "vulkan" or "xnnpack". An UnsupportedError lists what the format cannot express.

    With `as_exporter`, it also refuses what ExecuTorch's partitioner would not hand over, and
    chooses the calls and layouts that its exporter would, in place of the graph's placements.
    """
    if delegate not in _WRITERS:
        raise Error(f"the delegate must be {' or '.join(_WRITERS)}, not {delegate!r}")
    if graph.states:
        raise UnsupportedError(f"a {delegate} blob is written without state")
    count, graph = len(graph.nodes), _with_own_outputs(in_precision(graph, None))
    if as_exporter and len(graph.nodes) > count:
        raise UnsupportedError("the exporter copies no output that is an input or a repeat")
    graph = replace(graph, placements={}) if as_exporter and graph.placements else graph
    writer, lacking = _WRITERS[delegate][1](graph, as_exporter), []
    for node in graph.nodes:
        try:
            writer.add(node)
        except UnsupportedError as error:
            lacking.append(f"{node.op}: {error}")
    if lacking:
        lines = "\n  ".join(dict.fromkeys(lacking))
        raise UnsupportedError(f"a {delegate} blob cannot express:\n  {lines}")
    return writer.finish()


def is_delegated(delegate: str, graph: Graph) -> bool:
    """Whether the graph can be written as the exporter would write it."""
    try:
        to_blob(graph, delegate, as_exporter=True)
    except UnsupportedError:
        return False
    return True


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


def to_pte(graph: Graph, delegate: str, as_exporter: bool = False) -> bytes:
    """A program whose `forward` is one call of `to_blob` with these arguments."""
    blob, count = to_blob(graph, delegate, as_exporter), len(graph.inputs)
    metas = [graph.bounds[name] for name in (*(x.name for x in graph.inputs), *graph.outputs)]
    metas = [x if isinstance(x, Meta) else INTEGER for x in metas]
    dynamic = is_dynamic(graph)
    specs = [Record(key=DYNAMIC_OPTION, value=b"\1")] * (dynamic and delegate == "vulkan")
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
        delegates=[Record(id=_WRITERS[delegate][0], blob=Record(index=0), specs=specs)],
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

"""Writes a graph as one delegate blob in a minimal .pte, which ExecuTorch's own runtime loads."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from texeltwin.formats.executorch.blob import is_dynamic, tensor_size
from texeltwin.formats.executorch.flat import ALIGNMENT, Record
from texeltwin.formats.executorch.schemas import PROGRAM
from texeltwin.formats.executorch.write_vulkan import INTEGER, VulkanWriter
from texeltwin.formats.executorch.write_xnnpack import XnnpackWriter
from texeltwin.reference.errors import Error, UnsupportedError
from texeltwin.reference.graph import Graph, Node
from texeltwin.reference.inputs import Input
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
        if name not in free:
            copies.append(Node("clone", (name,), outputs[-1]))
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


def planned_tensor(plan: Record, meta: Meta, dynamic: bool) -> int:
    """Add a tensor with memory of its own to the plan, and give its number."""
    tensor = Record(
        kind="Tensor",
        dtype=meta.dtype,
        sizes=meta.shape,
        dim_order=range(len(meta.shape)),
        dynamic=dynamic,
    )
    allocate(plan, tensor)
    plan.values.append(Record(value=tensor))
    return len(plan.values) - 1


def allocate(plan: Record, tensor: Record) -> None:
    """Give the tensor new memory, at the end of the plan's first arena. Arena 0 is reserved."""
    plan.arena_sizes = [*plan.arena_sizes, 0, 0][: max(len(plan.arena_sizes), 2)]
    start = round_up(plan.arena_sizes[1], ALIGNMENT)
    high, low = divmod(start, 2**32)
    tensor.allocation = Record(arena=1, offset_low=low, offset_high=high)
    # XNNPACK may read up to one SIMD vector past the end of a tensor.
    plan.arena_sizes[1] = start + round_up(tensor_size(tensor) + ALIGNMENT, ALIGNMENT)


def around_blob(
    blob: bytes, delegate: Record, inputs: Sequence[Meta], outputs: Sequence[Meta], dynamic: bool
) -> bytes:
    """A program whose `forward` is one call of the blob. `delegate` has its id and its specs."""
    count, total = len(inputs), len(inputs) + len(outputs)
    ends = {"inputs": range(count), "outputs": range(count, total)}
    call = Record(kind="Delegate", index=0, args=range(total))
    plan = Record(
        name="forward",
        values=[],
        chains=[Record(steps=[Record(value=call)], **ends)],
        operators=[],
        delegates=[Record(id=delegate.id, blob=Record(index=0), specs=delegate.specs)],
        arena_sizes=[0, 0],
        **ends,
    )
    for meta in (*inputs, *outputs):
        planned_tensor(plan, meta, dynamic)
    return PROGRAM.encode(
        Record(
            plans=[plan],
            inline_blobs=[Record(value=blob)],
            # The runtime wants a table of constants, even if it holds only its dummy entry.
            segments=[Record(offset=0, size=0)],
            constants=Record(segment=0, offsets=[0]),
        )
    )


def to_pte(graph: Graph, delegate: str, as_exporter: bool = False) -> bytes:
    """A program whose `forward` is one call of `to_blob` with these arguments."""
    blob, dynamic = to_blob(graph, delegate, as_exporter), is_dynamic(graph)
    inputs = [graph.bounds[x.name] if isinstance(x, Input) else INTEGER for x in graph.inputs]
    specs = [Record(key=DYNAMIC_OPTION, value=b"\1")] if dynamic and delegate == "vulkan" else []
    outputs = [graph.bounds[name] for name in graph.outputs]
    return around_blob(
        blob, Record(id=_WRITERS[delegate][0], specs=specs), inputs, outputs, dynamic
    )

"""The calls of a Vulkan or an XNNPACK blob, and a new blob that holds some of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence

from texeltwin.formats.executorch import schemas
from texeltwin.formats.executorch.blob import (
    BlobWriter,
    call_label,
    constant_bytes,
    tensor_size,
    unwrap,
)
from texeltwin.formats.executorch.flat import Record
from texeltwin.formats.executorch.write_vulkan import INTEGER
from texeltwin.formats.executorch.xnnpack import operands_of, results_of
from texeltwin.reference.op import Meta

# Values by their position among a delegate call's arguments.
Ends = Mapping[int, int]


def changed(record: Record, **fields: object) -> Record:
    return Record(**vars(record) | fields)


class Calls:
    """A list of calls on numbered values."""

    labels: list[str]
    reads: list[list[int]]
    writes: list[list[int]]
    # The values that the caller must give.
    inputs: Collection[int]


class BlobCalls(Calls, ABC):
    input_ends: Ends
    output_ends: Ends

    @abstractmethod
    def meta(self, value: int) -> Meta:
        """The value as a caller would give it or get it."""

    @abstractmethod
    def encode(
        self, kept: Sequence[int], inputs: Ends, outputs: Ends, private: Collection[int]
    ) -> bytes:
        """A blob of these calls, with its constants inline. `private` values share no memory."""


class VulkanCalls(BlobCalls):
    def __init__(self, blob: memoryview, label: str, named: Callable[[str], memoryview]) -> None:
        self._graph, self._data = unwrap(blob, schemas.VULKAN_MAGIC, schemas.VULKAN)
        self._named, graph = named, self._graph
        self.labels = [call_label(label, i, x.name) for i, x in enumerate(graph.calls)]
        self.reads = [self._members(x.args[:-1]) for x in graph.calls]
        self.writes = [self._members(x.args[-1:]) for x in graph.calls]
        self.inputs, self.input_ends = graph.inputs, dict(enumerate(graph.inputs))
        self.output_ends = dict(enumerate(graph.outputs, len(graph.inputs)))

    def _members(self, values: Sequence[int]) -> list[int]:
        entries = ((i, self._graph.values[i].value) for i in values)
        return [
            x for i, entry in entries for x in (entry.value if entry.kind == "ValueList" else [i])
        ]

    def meta(self, value: int) -> Meta:
        entry = self._graph.values[value].value
        return (
            Meta(entry.sizes, entry.staging_dtype or entry.dtype)
            if entry.kind == "Tensor"
            else INTEGER
        )

    def encode(
        self, kept: Sequence[int], inputs: Ends, outputs: Ends, private: Collection[int]
    ) -> bytes:
        graph, writer = self._graph, BlobWriter()
        calls = [graph.calls[i] for i in kept]
        direct = [*inputs.values(), *outputs.values(), *(x for call in calls for x in call.args)]
        values = [Record(value=Record(kind="Null"))] * len(graph.values)
        for index in sorted({*direct, *self._members(direct)}):
            entry = graph.values[index].value
            if entry.kind == "Tensor" and entry.constant >= 0:
                data = constant_bytes(graph.constants[entry.constant], self._data, self._named)
                entry = changed(entry, constant=writer.add(data[: tensor_size(entry)], key=""))
            elif entry.kind == "Tensor" and index in private:
                entry = changed(entry, memory=-1)
            values[index] = Record(value=entry)
        ends = {"inputs": list(inputs.values()), "outputs": list(outputs.values())}
        fields = vars(changed(graph, calls=calls, values=values, **ends))
        return writer.wrap(schemas.VULKAN_MAGIC, schemas.VULKAN, **fields)


class XnnpackCalls(BlobCalls):
    def __init__(self, blob: memoryview, label: str, named: Callable[[str], memoryview]) -> None:
        self._graph, self._data = unwrap(blob, schemas.XNNPACK_MAGIC, schemas.XNNPACK)
        self._named, nodes = named, self._graph.nodes
        self._entries = {x.value.id: x.value for x in self._graph.values}
        self.labels = [call_label(label, i, x.op.kind) for i, x in enumerate(nodes)]
        self.reads = [[i for i in operands_of(x).values() if i != schemas.XNN_NONE] for x in nodes]
        self.writes = list(map(results_of, nodes))
        self.input_ends, self.output_ends = (
            {x.position: x.id for x in self._entries.values() if x.flags & flag}
            for flag in (schemas.XNN_INPUT, schemas.XNN_OUTPUT)
        )
        self.inputs = list(self.input_ends.values())

    def meta(self, value: int) -> Meta:
        return Meta(self._entries[value].sizes, self._entries[value].dtype)

    def _constant(self, entry: Record) -> memoryview:
        if not self._graph.constants:
            inline: memoryview = self._graph.inline_constants[entry.constant].value
            return inline
        stored = self._graph.constants[entry.constant]
        return constant_bytes(stored, self._data, self._named)[: tensor_size(entry)]

    def encode(
        self, kept: Sequence[int], inputs: Ends, outputs: Ends, private: Collection[int]
    ) -> bytes:
        """The runtime plans the memory itself."""
        writer, values = BlobWriter(), []
        writer.add(memoryview(b""))  # Constant 0 means none.
        ends = {x: (at, schemas.XNN_INPUT) for at, x in inputs.items()}
        ends |= {x: (at, schemas.XNN_OUTPUT) for at, x in outputs.items()}
        for index in sorted({*ends, *(x for i in kept for x in self.reads[i] + self.writes[i])}):
            entry, (position, flags) = self._entries[index], ends.get(index, (schemas.XNN_NONE, 0))
            constant = entry.constant and writer.add(self._constant(entry))
            values.append(
                Record(value=changed(entry, position=position, flags=flags, constant=constant))
            )
        return writer.wrap(
            schemas.XNNPACK_MAGIC,
            schemas.XNNPACK,
            nodes=[self._graph.nodes[i] for i in kept],
            values=values,
            externals=len(ends),
            inputs=list(inputs.values()),
            outputs=list(outputs.values()),
        )


# By a delegate's id.
BLOB_CALLS: dict[str, Callable[[memoryview, str, Callable[[str], memoryview]], BlobCalls]] = {
    "VulkanBackend": VulkanCalls,
    "XnnpackBackend": XnnpackCalls,
}

"""Reads a Vulkan delegate blob: ATen calls on tensors that are tagged with their layouts."""

import functools
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from texeltwin.formats.builder import Symbol, Tensor
from texeltwin.formats.executorch.blob import Context, call_label, constant_bytes, unwrap
from texeltwin.formats.executorch.flat import Number, Record
from texeltwin.formats.executorch.schemas import (
    VULKAN,
    VULKAN_LAYOUT,
    VULKAN_MAGIC,
    VULKAN_STORAGE,
)
from texeltwin.formats.importer import Declared, pick
from texeltwin.reference.errors import Error, require
from texeltwin.reference.graph import Placement
from texeltwin.reference.layout import PACKED_DIMS, STORAGES
from texeltwin.reference.op import Meta
from texeltwin.reference.program_file import Held

PREPACK = "et_vk.prepack.default"
# These write only part of their result, so it is an operand too.
_PARTIAL = ("etvk.copy_offset", "etvk.copy_channel_offset")


class VulkanBlob:
    def __init__(self, blob: memoryview, context: Context) -> None:
        self._context, self._importer = context, context.importer
        self._graph, self._data = unwrap(blob, VULKAN_MAGIC, VULKAN)
        self._values: dict[int, Any] = {}
        # By shared memory id, the tensor that was last written there.
        self._holders: dict[int, int] = {}
        self._prepacked: set[int] = set()
        # For untagged tensors. The runtime has these defaults, and ignores the blob's overrides.
        self._storage = self._spec("storage_type_override", VULKAN_STORAGE) or "texture_3d"
        self._layout = self._spec("memory_layout_override", VULKAN_LAYOUT) or "width"
        ids = self._graph.inputs
        self.inputs: Mapping[int, Meta] = dict(enumerate(map(self._staged, ids)))
        self.outputs: Sequence[int] = range(len(ids), len(ids) + len(self._graph.outputs))

    def _spec(self, key: str, kind: Number) -> Any:
        value = self._context.specs.get(key)
        return None if value is None else kind.named(int.from_bytes(value, "little"))

    def _entry(self, index: int) -> Record:
        entry: Record = pick(self._graph.values, index, "value").value
        return entry

    def _declared(self, index: int) -> Declared:
        entry = self._entry(index)
        return Meta(entry.sizes, entry.dtype) if entry.kind == "Tensor" else None

    def _staged(self, index: int) -> Meta:
        """A value as the caller holds it. An integer may come as a tensor of one element."""
        entry = self._entry(index)
        if entry.kind != "Tensor":
            return Meta((1,), "int32")
        return Meta(entry.sizes, entry.staging_dtype or entry.dtype)

    def _members(self, index: int) -> Sequence[int]:
        entry = self._entry(index)
        return entry.value if entry.kind == "ValueList" else [index]

    def _placement(self, entry: Record) -> Placement:
        layout, storage = entry.layout or self._layout, entry.storage or self._storage
        if layout not in PACKED_DIMS or storage not in STORAGES:
            self._importer.lacks(f"{storage} storage with the memory layout {layout}")
            return Placement()
        return Placement(storage, PACKED_DIMS.index(layout))

    def _read(self, index: int) -> Any:
        entry = self._entry(index)
        if entry.kind == "Tensor" and index not in self._values and entry.constant >= 0:
            stored = pick(self._graph.constants, entry.constant, "constant")
            data = constant_bytes(stored, self._data, self._context.named)
            array = self._importer.array(data, Meta(entry.sizes, entry.dtype))
            self._values[index] = self._importer.builder.constant(array)
        if index in self._values:
            self._check_memory(index, entry)
            return self._values[index]
        if entry.kind == "ValueList":
            nested = any(self._entry(i).kind == "ValueList" for i in entry.value)
            require(not nested, f"value {index} is a list of lists")
            return [self._read(i) for i in entry.value]
        if entry.kind == "Null":
            return None
        require(hasattr(entry, "value"), f"value {index} is read before anything writes it")
        # Equal scalars share one value whatever their types, so a dim of 1 may be stored as True.
        return int(entry.value) if entry.kind == "Bool" else entry.value

    def _is_pooled(self, index: int, entry: Record) -> bool:
        shares = entry.kind == "Tensor" and entry.memory >= 0 and entry.constant < 0
        return shares and 0 not in entry.sizes and index not in self._prepacked

    def _check_memory(self, index: int, entry: Record) -> None:
        """Our backends plan their own memory, so they would hide this fault of the file."""
        if self._is_pooled(index, entry) and (other := self._holders[entry.memory]) != index:
            warnings.warn(
                f"{self._importer.builder.origin}: value {index} is read after value {other} "
                f"overwrote their shared memory {entry.memory}, so ExecuTorch may compute garbage",
                stacklevel=1,
            )

    def _write(self, index: int, value: Any) -> None:
        entry = self._entry(index)
        if entry.kind == "Tensor":
            value = self._importer.builder.place(value, self._placement(entry))
        if self._is_pooled(index, entry):
            self._holders[entry.memory] = index
        self._values[index] = value

    def _receive(self, index: int, value: Any) -> Any:
        if isinstance(value, Tensor) and not self._declared(index):
            return self._importer.call("et_vk.select_as_symint.default", [value, 0, 0])
        return value

    def _call(self, call: Record, first: Declared) -> Any:
        b = self._importer.builder
        *operands, result = call.args
        arguments = [self._read(i) for i in operands]
        if call.name in _PARTIAL and first:
            arguments.append(self._values.get(result) or b.constant(self._importer.zeros(first)))
        return self._importer.call(call.name, arguments, first.dtype if first else None)

    def run(self, arguments: Mapping[int, Any]) -> list[Any]:
        importer, b, graph = self._importer, self._importer.builder, self._graph
        label = self._context.label
        for position, index in enumerate(graph.inputs):
            receive = functools.partial(self._receive, index, arguments[position])
            self._write(index, *importer.step(f"{label} input", [self._declared(index)], receive))
        received = [self._values[index] for index in graph.inputs]
        if not all(call.args for call in graph.calls):
            raise Error("a Vulkan call has no result")
        writes = Counter(call.args[-1] for call in graph.calls)
        states: dict[int, Tensor] = {}
        for number, call in enumerate(graph.calls):
            results = self._members(call.args[-1])
            declared = [self._declared(i) for i in results]
            run = functools.partial(self._call, call, declared[0])
            values = importer.step(call_label(label, number, call.name), declared, run)
            for index, value in zip(results, values):
                if call.name == PREPACK:
                    self._prepacked.add(index)
                    # It is uploaded once, so what a later call writes there lasts between runs.
                    if writes[index] > 1 and value.data is not None:
                        value = states[index] = b.state(value.data)
                self._write(index, value)
        b.origin = f"{label} output"
        for index, state in states.items():
            b.update(state, self._values[index])
        for outer, inner in zip(arguments.values(), received):
            # A cache was written, and what we hold is a cast or a clone of the caller's.
            if isinstance(inner, Tensor) and inner not in (outer, b.latest(inner)):
                b.overwrite(outer, b.latest(inner).to(outer.dtype))
        self._record({index for index, count in writes.items() if count > 1})
        return [self._send(index) for index in graph.outputs]

    def _record(self, rewritten: set[int]) -> None:
        b, context = self._importer.builder, self._context
        ends = {*self._graph.inputs, *self._graph.outputs}
        for index, value in self._values.items():
            if isinstance(value, Symbol):
                context.held[index] = [Held(value.name)]
            elif isinstance(value, Tensor) and index not in rewritten and b.latest(value) == value:
                context.held[index] = [Held(value.name)]
                context.intermediates.extend({index} - ends)

    def _send(self, index: int) -> Any:
        value = self._read(index)
        if not isinstance(value, Tensor):
            return value
        return self._importer.fit(value.builder.latest(value), self._staged(index))

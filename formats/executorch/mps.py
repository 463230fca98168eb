"""Reads an MPS delegate blob."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from texeltwin.formats.builder import Tensor
from texeltwin.formats.executorch.blob import Context
from texeltwin.formats.executorch.flat import Record, span
from texeltwin.formats.executorch.mps_schema import (
    HEADER,
    MAGIC,
    MPS,
    NODE,
    OPERAND,
    OPERANDS,
    Call,
)
from texeltwin.formats.importer import pick
from texeltwin.reference.errors import UnsupportedError, require
from texeltwin.reference.op import Meta

# Zero or an empty string in these fields means that the argument was left out.
_OPTIONAL = ("divisor", "approximate")


class MpsBlob:
    def __init__(self, blob: memoryview, context: Context) -> None:
        self._label, self._importer = context.label, context.importer
        magic, start, size = HEADER.unpack(span(blob, 0, HEADER.size, "the blob's header"))
        require(magic == MAGIC, f"its MPS blob has the magic {magic!r}, not {MAGIC!r}")
        self._data = span(blob, start, size, "the blob's data") if size else blob[:0]
        self._graph = graph = MPS.decode(blob[HEADER.size :])
        self._constants = set(graph.constants)
        self._values: dict[int, Tensor] = {}
        # With `use_fp16` the tensors still say fp32, and each input is cast in place.
        casts = (node.op for node in graph.nodes if node.op.kind == "Cast")
        self._half = any(n.x == n.out and n.dtype == "float16" for n in casts)
        self.inputs: Mapping[int, Meta] = dict(enumerate(map(self._stored, graph.inputs)))
        self.outputs: Sequence[int] = [len(graph.inputs) + i for i in range(len(graph.outputs))]

    def _stored(self, index: int) -> Meta:
        entry = pick(self._graph.values, index, "tensor")
        return Meta(entry.sizes, entry.dtype)

    def _declared(self, index: int) -> Meta:
        shape, dtype = self._stored(index)
        if dtype in ("int4", "uint4"):
            return Meta((*shape[:-1], shape[-1] // 2), "uint8")
        return Meta(shape, "float16" if self._half and dtype == "float32" else dtype)

    def _read(self, index: int) -> Tensor | None:
        if index != -1 and index not in self._values:
            require(index in self._constants, f"tensor {index} is read before anything writes it")
            entry, declared = pick(self._graph.values, index, "tensor"), self._declared(index)
            inline = entry.inline and entry.inline.value
            data = inline or span(self._data, entry.offset, entry.size, "a constant")
            stored = self._stored(index) if entry.dtype == "float32" else declared
            constant = self._importer.builder.constant(self._importer.array(data, stored))
            self._values[index] = self._importer.fit(constant, declared)
        return self._values.get(index)

    def _node(self, node: Record, dtype: str) -> Any:
        n, call = node.op, NODE.members.get(node.op.kind)
        if not isinstance(call, Call):
            raise UnsupportedError(f"the MPS node of {n.kind}")
        fields = vars(n) | (vars(node.limits) if node.limits else {})
        for name, kind in call.fields.items():
            if kind is OPERAND:
                fields[name] = self._read(fields[name])
            elif kind is OPERANDS:
                fields[name] = [self._read(index) for index in fields[name]]
            elif name in _OPTIONAL:
                fields[name] = fields[name] or None
        if n.kind == "DequantizePerChannelGroup":
            fields["stored"] = self._stored(n.x).dtype
        arguments = [
            [fields[part] for part in name.split(",")] if "," in name else fields.get(name)
            for name in call.arguments
        ]
        if n.kind.endswith("Conv2D") and fields["weight"].rank == 3:
            arguments = [x[1:] if isinstance(x, list) else x for x in arguments]
        return self._importer.call(call.op, arguments, dtype)

    def run(self, arguments: Mapping[int, Any]) -> list[Tensor | None]:
        for position, index in enumerate(self._graph.inputs):
            self._values[index] = self._importer.fit(arguments[position], self.inputs[position])
        for number, node in enumerate(self._graph.nodes):
            n = node.op
            named = [getattr(n, name) for name in sorted(vars(n)) if name.startswith("out")]
            results = n.outs if n.kind == "SplitWithSizes" else named
            declared = [self._declared(index) for index in results]
            if n.kind == "Cast":
                declared = [declared[0]._replace(dtype=n.dtype)]
            run = functools.partial(self._node, node, declared[0].dtype if declared else "")
            values = self._importer.step(f"{self._label}[{number}] {n.kind}", declared, run)
            self._values.update(zip(results, values))
        return [self._read(index) for index in self._graph.outputs]

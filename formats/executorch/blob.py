"""What the delegates' blobs have in common."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from texeltwin.formats.executorch.flat import ALIGNMENT, Record, Schema, span
from texeltwin.formats.executorch.schemas import BLOB_HEADER, BY_KEY
from texeltwin.formats.importer import Importer
from texeltwin.reference.dtypes import Array, narrow
from texeltwin.reference.errors import UnsupportedError
from texeltwin.reference.graph import Graph
from texeltwin.reference.inputs import Dim, IntInput
from texeltwin.reference.interpreter import literal
from texeltwin.reference.layout import round_up
from texeltwin.reference.op import Meta
from texeltwin.reference.program_file import Held


@dataclass(frozen=True)
class Context:
    """What a blob needs from the program around it."""

    importer: Importer
    # Names the blob in each node's origin.
    label: str
    named: Callable[[str], memoryview]
    specs: Mapping[str, memoryview] = field(default_factory=dict)
    # Filled in as the blob is read, for each of its values that is written only once: where the
    # graph has that value, the best place first, and whether the blob could output it too.
    held: dict[int, list[Held]] = field(default_factory=dict)
    intermediates: list[int] = field(default_factory=list)


def constant_bytes(
    entry: Record, data: memoryview, named: Callable[[str], memoryview]
) -> memoryview:
    if entry.offset == BY_KEY:
        return named(entry.key)
    return span(data, entry.offset, entry.size, "a constant")


def tensor_size(tensor: Record) -> int:
    """The bytes that a tensor of a program or a blob takes, at its bound."""
    stored = "uint16" if tensor.dtype == "bfloat16" else tensor.dtype
    return int(math.prod(tensor.sizes)) * np.dtype(stored).itemsize


def call_label(scope: str, number: int, name: str) -> str:
    """The origin of the nodes that one call becomes."""
    return f"{scope}[{number}] {name}"


class Blob(Protocol):
    # By position among the call's arguments: what the caller passes, and what it gets.
    inputs: Mapping[int, Meta]
    outputs: Sequence[int]

    def run(self, arguments: Mapping[int, Any]) -> Sequence[Any]:
        """Add the blob's nodes to the graph. Gives a value for each of `outputs`."""


def unwrap(blob: memoryview, magic: bytes, schema: Schema) -> tuple[Record, memoryview]:
    """A blob's graph and its constants' bytes. The oldest blobs are a flatbuffer alone."""
    if blob[4:8] != magic:
        return schema.decode(blob), blob[:0]
    header = span(blob, 0, BLOB_HEADER.size, "the blob's header")
    _, _, start, size, data_start, data_size = BLOB_HEADER.unpack(header)
    data = span(blob, data_start, data_size, "the blob's data") if data_size else blob[data_start:]
    return schema.decode(span(blob, start, size, "the blob's graph")), data


def expressible(condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(what)


def is_dynamic(graph: Graph) -> bool:
    """Whether any size may change between runs."""
    return any(
        isinstance(x, IntInput) or any(isinstance(dim, Dim) for dim in x.dims) for x in graph.inputs
    )


def number_as_tensor(number: Any, dtype: str) -> Array:
    """A number keeps fp32 precision beside fp16, and rounding it would change the answer."""
    exact = literal(number, dtype)
    array = narrow(exact, dtype)
    expressible(array == exact or np.isnan(exact), f"a number that {dtype} does not hold")
    return array


class BlobWriter:
    """Gathers constants, then puts the header, the graph and those together."""

    def __init__(self) -> None:
        self.constants: list[Record] = []
        self._data = bytearray()

    def add(self, array: Array | memoryview, key: str | None = None) -> int:
        self.constants.append(Record(offset=len(self._data), size=array.nbytes, key=key))
        # XNNPACK may read up to one SIMD vector past the end of a tensor.
        self._data += array.tobytes() + bytes(ALIGNMENT + -array.nbytes % ALIGNMENT)
        return len(self.constants) - 1

    def wrap(self, magic: bytes, schema: Schema, **fields: Any) -> bytes:
        graph = schema.encode(Record(**fields | {"version": "0", "constants": self.constants}))
        start, size = round_up(BLOB_HEADER.size, ALIGNMENT), round_up(len(graph), ALIGNMENT)
        extents = start, len(graph), start + size, len(self._data)
        header = BLOB_HEADER.pack(magic, BLOB_HEADER.size, *extents)
        return b"".join([header.ljust(start, b"\0"), graph.ljust(size, b"\0"), self._data])

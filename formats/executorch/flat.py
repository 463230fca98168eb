"""FlatBuffers, read and written from a schema that is plain data.

The `flatbuffers` package has no verifier for Python and trusts every offset, so this reads them.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from texeltwin.reference.errors import Error

ALIGNMENT = 16


class Record(SimpleNamespace):
    """A table's fields by name. A member of a union also has `kind`."""


@dataclass(frozen=True, eq=False)
class Number:
    # As `struct` spells it.
    code: str
    default: int = 0
    # An enum is read and written by these names. Any other value is read as "type N".
    names: Mapping[int, str | None] = field(default_factory=dict)

    @cached_property
    def packing(self) -> struct.Struct:
        return struct.Struct(f"<{self.code}")

    @cached_property
    def numbers(self) -> dict[str | None, int]:
        return {name: number for number, name in self.names.items()}

    def named(self, number: Any) -> Any:
        return self.names.get(number, f"type {number}") if self.names else number


@dataclass(frozen=True)
class Vector:
    item: "Number | Table"


@dataclass(frozen=True)
class Bytes:
    text: bool


class Union:
    """The members in the order of their tags, from 1."""

    def __init__(self, **members: "Table") -> None:
        self.members = members
        self.kinds = dict(enumerate(members, 1))
        self.tags = {kind: tag for tag, kind in self.kinds.items()}


class Table:
    """The fields in slot order. None stands for one that is neither read nor written."""

    def __init__(self, /, **fields: "Field | None") -> None:
        self.fields = fields
        # A union's tag takes the slot before its own.
        self.slots: list[tuple[int, str, Field]] = []
        self.width = 0
        for name, kind in fields.items():
            self.width += 2 if isinstance(kind, Union) else 1
            if kind:
                self.slots.append((self.width - 1, name, kind))


Field = Number | Vector | Bytes | Union | Table
BOOL, U8, I8, U16, U32, I32, U64, I64, F32, F64 = map(Number, "?BbHIiQqfd")
TEXT, BYTES = Bytes(text=True), Bytes(text=False)


def span(data: memoryview, start: int, size: int, what: str) -> memoryview:
    if start < 0 or start + size > len(data):
        raise Error(
            f"it is truncated or damaged: {what} needs bytes {start} to {start + size} "
            f"of only {len(data)}"
        )
    return data[start : start + size]


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self._data = data
        # Many offsets may lead to one table or vector, so a small file could decode without end.
        self._budget = 4 * len(data)

    def _take(self, start: int, size: int, what: str) -> memoryview:
        self._budget -= size
        if self._budget < 0:
            raise Error("it is damaged: its tables decode to far more than its size")
        return span(self._data, start, size, what)

    def number(self, kind: Number, at: int, what: str) -> Any:
        return kind.packing.unpack(self._take(at, kind.packing.size, what))[0]

    def follow(self, kind: Field, at: int, what: str) -> Any:
        """What the offset at `at` leads to."""
        at += self.number(U32, at, what)
        if isinstance(kind, Table):
            return self._table(kind, at, what)
        count, at = self.number(U32, at, what), at + 4
        if kind is BYTES:
            return span(self._data, at, count, what)
        if not isinstance(kind, Vector):
            return str(self._take(at, count, what), "utf-8")
        if isinstance(kind.item, Number):
            items = self._take(at, count * kind.item.packing.size, what)
            return struct.unpack(f"<{count}{kind.item.code}", items)
        span(self._data, at, 4 * count, what)
        return [self.follow(kind.item, at + 4 * i, what) for i in range(count)]

    def _table(self, table: Table, at: int, what: str) -> Record:
        vtable = at - self.number(I32, at, what)
        (size,) = U16.packing.unpack(span(self._data, vtable, 2, what))
        count = min(max(size // 2 - 2, 0), table.width)
        stored = struct.unpack(f"<{count}H", span(self._data, vtable + 4, 2 * count, what))
        offsets = stored + (0,) * (table.width - count)
        fields: dict[str, Any] = {}
        for slot, name, kind in table.slots:
            place = at + offsets[slot]
            if isinstance(kind, Number):
                value = self.number(kind, place, name) if offsets[slot] else kind.default
                fields[name] = kind.named(value)
            elif isinstance(kind, Union):
                tag = self.number(U8, at + offsets[slot - 1], name) if offsets[slot - 1] else 0
                known = kind.kinds.get(tag) if offsets[slot] else None
                fields[name] = self.follow(kind.members[known], place, known) if known else Record()
                fields[name].kind = known or f"kind {tag}"
            elif offsets[slot]:
                fields[name] = self.follow(kind, place, name)
            else:
                fields[name] = () if isinstance(kind, Vector) else _ABSENT.get(kind)
        return Record(**fields)


_ABSENT: dict[object, object] = {TEXT: "", BYTES: memoryview(b"")}


class _Writer:
    """Writes front to back, each table before what it refers to.

    The package's Builder makes several Python calls for each number, which is too slow for a fuzzer
    that writes a program for every case.
    """

    def __init__(self, identifier: bytes) -> None:
        self.data = bytearray(bytes(4) + identifier)

    def _align(self, step: int, ahead: int = 0) -> int:
        self.data += bytes(-(len(self.data) + ahead) % step)
        return len(self.data)

    def link(self, at: int, kind: Field, value: Any) -> None:
        """Append the value, and make the offset at `at` lead to it."""
        start = self._table(kind, value) if isinstance(kind, Table) else self._vector(kind, value)
        U32.packing.pack_into(self.data, at, start - at)

    def _vector(self, kind: Field, items: Any) -> int:
        if not isinstance(kind, Vector):
            raw = items.encode() if kind is TEXT else items
            start = self._align(4 if kind is TEXT else ALIGNMENT, 4)
            self.data += b"".join([U32.packing.pack(len(raw)), raw, b"\0"])
        elif isinstance(kind.item, Number):
            start = self._align(8, 4)
            self.data += struct.pack(f"<I{len(items)}{kind.item.code}", len(items), *items)
        else:
            start = self._align(4)
            self.data += U32.packing.pack(len(items)) + bytes(4 * len(items))
            for i, item in enumerate(items, 1):
                self.link(start + 4 * i, kind.item, item)
        return start

    def _table(self, table: Table, record: Record) -> int:
        given, offsets, body = vars(record), [0] * table.width, bytearray(4)
        links: list[tuple[int, Field, Any]] = []

        def put(slot: int, kind: Number, value: Any) -> int:
            body.extend(bytes(-len(body) % kind.packing.size))
            offsets[slot] = len(body)
            body.extend(kind.packing.pack(value))
            return offsets[slot]

        for slot, name, kind in table.slots:
            if (value := given.get(name)) is None:
                continue
            if isinstance(kind, Number):
                put(slot, kind, kind.numbers[value] if kind.names else value)
                continue
            if isinstance(kind, Union):
                put(slot - 1, U8, kind.tags[value.kind])
                kind = kind.members[value.kind]
            links.append((put(slot, U32, 0), kind, value))
        vtable = struct.pack(f"<{table.width + 2}H", 2 * table.width + 4, len(body), *offsets)
        start = self._align(8, len(vtable)) + len(vtable)
        I32.packing.pack_into(body, 0, len(vtable))
        self.data += vtable + body
        for offset, kind, value in links:
            self.link(start + offset, kind, value)
        return start


@dataclass(frozen=True)
class Schema:
    root: Table
    # The first is the one that is written.
    identifiers: tuple[bytes, ...]

    def matches(self, data: bytes | memoryview) -> bool:
        return bytes(data[4:8]) in self.identifiers

    def decode(self, data: memoryview) -> Record:
        if not self.matches(data):
            raise Error(f"it has the identifier {bytes(data[4:8])!r}, not {self.identifiers[0]!r}")
        root: Record = _Reader(data).follow(self.root, 0, "the root table")
        return root

    def encode(self, root: Record, header_size: int = 0) -> bytes:
        """`header_size` bytes are left free after the identifier."""
        writer = _Writer(self.identifiers[0] + bytes(header_size))
        writer.link(0, self.root, root)
        return bytes(writer.data)

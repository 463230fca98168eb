"""The bytes that follow a program's flatbuffer, and those in the .ptd files beside it."""

import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

from texeltwin.formats.executorch.flat import Record, Schema, span
from texeltwin.formats.executorch.schemas import (
    PROGRAM,
    PROGRAM_HEADER,
    WEIGHTS,
    WEIGHTS_0_6,
    WEIGHTS_HEADER,
    WEIGHTS_PROBE,
)
from texeltwin.formats.importer import pick
from texeltwin.reference.errors import MALFORMED, Error, require
from texeltwin.reference.layout import round_up

_SEGMENT_ALIGNMENT = 128


class Segmented:
    """A flatbuffer and its segments, each of which is checked to lie within the file."""

    def __init__(self, data: memoryview, schema: Schema, header: struct.Struct) -> None:
        self.root = schema.decode(data)
        magic, base = header.unpack(span(data, 8, header.size, "the header"))
        held = any(x.size for x in self.root.segments)
        require(magic in (b"eh00", b"FH01") or not held, "it has segments, but no header for them")
        self.segments = [
            span(data, base + x.offset, x.size, f"segment {i}") if x.size else data[:0]
            for i, x in enumerate(self.root.segments)
        ]
        self.named = {x.key: self.segment(x.segment) for x in self.root.named}

    def segment(self, index: int) -> memoryview:
        return pick(self.segments, index, "segment")


class ProgramData(Segmented):
    """A .pte, and the ways to the bytes of its weights and blobs."""

    def __init__(self, data: memoryview, weights: Callable[[str], memoryview]) -> None:
        super().__init__(data, PROGRAM, PROGRAM_HEADER)
        self._weights = weights

    def by_key(self, key: str) -> memoryview:
        return self.named[key] if key in self.named else self._weights(key)

    def blob(self, delegate: Record) -> memoryview:
        if delegate.blob.in_segment:
            return self.segment(delegate.blob.index)
        inline: memoryview = pick(self.root.inline_blobs, delegate.blob.index, "blob").value
        return inline

    def tensor_bytes(self, tensor: Record) -> memoryview | None:
        """Bytes that start with the tensor's stored elements, if it has any."""
        root, extra = self.root, tensor.extra
        if extra and extra.external:
            return self.by_key(extra.name)
        if not tensor.data:
            return None
        if tensor.allocation:
            table = pick(root.mutable, extra.mutable_segment if extra else 0, "mutable segment")
        elif root.constants and root.constants.offsets:
            table = root.constants
        else:
            inline: memoryview = pick(root.inline_constants, tensor.data, "constant").value
            return inline
        segment, start = self.segment(table.segment), pick(table.offsets, tensor.data, "data")
        return span(segment, start, max(len(segment) - start, 0), "a constant")


def with_segments(schema: Schema, root: Record, segments: Sequence[bytes | memoryview]) -> bytes:
    """A .pte or a .ptd file: the flatbuffer with its extended header, and then the segments."""
    sizes = [round_up(len(x), _SEGMENT_ALIGNMENT) for x in segments]
    *offsets, total = itertools.accumulate(sizes, initial=0)
    root.segments = [Record(offset=at, size=len(x)) for at, x in zip(offsets, segments)]
    flat = schema.encode(root, header_size := 32 if schema is PROGRAM else 40)
    base = round_up(len(flat), _SEGMENT_ALIGNMENT)
    if schema is PROGRAM:
        header = struct.pack("<4sIQQQ", b"eh00", header_size, len(flat), base, total)
    else:
        start = 8 + header_size
        header = struct.pack(
            "<4sIQQQQ", b"FH01", header_size, start, len(flat) - start, base, total
        )
    padded = (part for x, size in zip(segments, sizes) for part in (x, bytes(size - len(x))))
    return b"".join([flat[:8], header, flat[8 + header_size :], bytes(base - len(flat)), *padded])


def _merged(files: Sequence[bytes]) -> bytes:
    """One .ptd file with the weights of all these, since a runtime is given only one."""
    parts = [Segmented(memoryview(x), WEIGHTS, WEIGHTS_HEADER) for x in files]
    entries = {x.key: (x, part.named[x.key]) for part in parts for x in part.root.named}
    named = [Record(**vars(x) | {"segment": i}) for i, (x, _) in enumerate(entries.values())]
    return with_segments(WEIGHTS, Record(named=named), [data for _, data in entries.values()])


def _by_key(data: memoryview) -> dict[str, memoryview]:
    if not WEIGHTS_PROBE.decode(data).fourth:
        return Segmented(data, WEIGHTS, WEIGHTS_HEADER).named
    file = Segmented(data, WEIGHTS_0_6, WEIGHTS_HEADER)
    # A tensor is taken to end where the next begins. The program says how much of that it needs.
    ends = {(i, len(segment)) for i, segment in enumerate(file.segments)}
    edges = sorted(ends | {(x.segment, x.offset) for x in file.root.tensors})
    following = {edge: end for edge, (_, end) in itertools.pairwise(edges)}
    tensors = {
        x.key: file.segment(x.segment)[x.offset : following.get((x.segment, x.offset))]
        for x in file.root.tensors
    }
    return file.named | tensors


def weights_in(data: bytes) -> Callable[[str], memoryview]:
    """Finds data by key in one .ptd file, which may be empty."""
    return (_by_key(memoryview(data)) if data else {}).__getitem__


def _read_weights(path: Path) -> dict[str, memoryview]:
    try:
        require(path.is_file(), "there is no such file")
        return _by_key(memoryview(path.read_bytes()))
    except (Error, *MALFORMED) as error:
        raise Error(f"the weights {path}: {error}") from None


class Weights:
    """Finds data by key. A program does not name its .ptd files, so we try those nearby."""

    def __init__(self, model: Path, given: Sequence[Path]) -> None:
        self._model, self._given = model, given
        self._read = functools.cache(_read_weights)
        # The bytes of each file that has had a wanted key.
        self._used: dict[Path, bytes] = {}
        for path in given:
            self._read(path)

    @functools.cached_property
    def _choices(self) -> list[Sequence[Path]]:
        if self._given:
            return [self._given]
        nearby = sorted(self._model.parent.glob("*.ptd"))
        return [[x for x in nearby if x.stem == self._model.stem], nearby]

    def __call__(self, key: str) -> memoryview:
        for paths in self._choices:
            if found := [path for path in paths if key in self._read(path)]:
                first, *others = (self._read(path)[key] for path in found)
                if any(other != first for other in others):
                    names = " and ".join(map(str, found))
                    raise Error(f"{names} differ in the weight {key!r}: name one with --weights")
                self._used[found[0]] = cast(bytes, first.obj)
                return first
        searched = ", ".join(map(str, self._choices[-1]))
        where = f"it is not in {searched}" if searched else "there is none beside the model"
        raise Error(f"the weight {key!r} is in a .ptd file, but {where}: name it with --weights")

    def used(self) -> bytes:
        """A .ptd file with every weight that has been asked for, or nothing if none has."""
        files = list(self._used.values())
        return _merged(files) if len(files) > 1 else b"".join(files)

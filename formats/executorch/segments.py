"""The bytes that follow a program's flatbuffer, and those in the .ptd files beside it."""

import functools
import itertools
import struct
from collections.abc import Sequence
from pathlib import Path

from texeltwin.formats.executorch.flat import Schema, span
from texeltwin.formats.executorch.schemas import WEIGHTS, WEIGHTS_0_6, WEIGHTS_HEADER, WEIGHTS_PROBE
from texeltwin.formats.importer import pick
from texeltwin.reference.errors import MALFORMED, Error, require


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
                return first
        searched = ", ".join(map(str, self._choices[-1]))
        where = f"it is not in {searched}" if searched else "there is none beside the model"
        raise Error(f"the weight {key!r} is in a .ptd file, but {where}: name it with --weights")

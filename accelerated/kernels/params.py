"""The GLSL types of a kernel's parameters, and their layout in its uniform block.

The structs are read from prelude.glsl, so the host and the shaders cannot disagree about them.
"""

import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from texeltwin.reference.layout import round_up
from texeltwin.shaders import BUILT_IN


class Type(NamedTuple):
    name: str
    # Its size in 32-bit words, with padding.
    words: int
    # For a struct: each member's type, and which of the struct's words it has.
    members: Mapping[str, tuple["Type", slice]] = {}

    def pack(self, **members: Sequence[int]) -> list[int]:
        """The words of a struct, from those of each member."""
        words = [0] * self.words
        for name, (_, span) in self.members.items():
            words[span] = members[name]
        return words

    def expression(self, words: Sequence[object]) -> str:
        """GLSL for a value of this type, from an integer expression for each word."""
        parts = [kind.expression(words[span]) for kind, span in self.members.values()]
        constructor = "intBitsToFloat" if self is FLOAT else self.name
        return f"{constructor}({', '.join(parts or map(str, words))})"


def std140(types: Iterable[Type]) -> Iterator[slice]:
    """Which words each of these has, as the members of a block or a struct."""
    end = 0
    for kind in types:
        start = round_up(end, kind.words if kind.words < 3 else 4)
        yield slice(start, end := start + kind.words)


def float_bits(value: float) -> int:
    """The bits of an fp32 value. A number past its range becomes an infinity."""
    return array("i", array("f", [value]).tobytes())[0]


def _read_types(source: str) -> dict[str, Type]:
    types = {"int": Type("int", 1)} | {f"ivec{n}": Type(f"ivec{n}", n) for n in (2, 3, 4)}
    for name, body in re.findall(r"(?ms)^struct (\w+) {(.*?)^};", source):
        members = {x: types[kind] for kind, x in re.findall(r"(?m)^ +(\w+) (\w+);", body)}
        spans = list(std140(members.values()))
        placed = dict(zip(members, zip(members.values(), spans)))
        types[name] = Type(name, round_up(spans[-1].stop), placed)
    return types


FLOAT = Type("float", 1)
TYPES = _read_types((BUILT_IN / "prelude.glsl").read_text())

"""Small automatic changes to the shaders."""

import random
import re
from typing import NamedTuple

from texeltwin.shaders import BUILT_IN, shader_files

_SWAPS = {
    " + ": " - ", " - ": " + ", " * ": " + ", " / ": " * ", " % ": " / ", " += ": " = ",
    " < ": " <= ", " <= ": " < ", " > ": " >= ", " >= ": " > ", " == ": " != ", " != ": " == ",
    " && ": " || ", " || ": " && ", " << ": " >> ", " >> ": " << ", " & ": " | ", " | ": " & ",
    "min(": "max(", "max(": "min(",
}  # fmt: skip
_NEXT_LANE = str.maketrans("xyzw", "yxwz")
# By kind: what to look for, and what to make of it.
_RULES = {
    "operator": ("|".join(map(re.escape, _SWAPS)), lambda m: _SWAPS[m[0]]),
    "integer": (
        r"(?<![\w.-])(0x[0-9a-f]+|\d+)(?=[ul]?\b(?![.e]))",
        lambda m: str(int(m[0], 0) + 1),
    ),
    "float": (r"(?<![\w.])\d+\.\d+(?![\de])", lambda m: repr(float(m[0]) * 1.1 or 1.0)),
    "swizzle": (r"(?<=[a-z\])])\.[xyzw]{1,4}\b", lambda m: m[0].translate(_NEXT_LANE)),
    "check": (r"if \(.*\) (return|continue);", lambda m: ""),
    "barrier": (r"barrier\(\);", lambda m: ";"),
}


class Mutant(NamedTuple):
    file: str
    line: int
    kind: str
    before: str
    after: str

    def text(self):
        lines = (BUILT_IN / self.file).read_text().split("\n")
        lines[self.line - 1] = self.after
        return "\n".join(lines)


def all_mutants(skip=()):
    """One for every place in the shaders' statements where a rule applies."""
    for path in shader_files(BUILT_IN):
        for number, line in enumerate([] if path.name in skip else path.read_text().split("\n"), 1):
            code = line.partition("//")[0]
            if code.lstrip().startswith(("#", "layout")):
                continue
            for kind, (pattern, change) in _RULES.items():
                for match in re.finditer(pattern, code):
                    after = code[: match.start()] + change(match) + code[match.end() :]
                    yield Mutant(path.name, number, kind, line, after)


def shuffled(seed, skip=()):
    mutants = list(all_mutants(skip))
    random.Random(seed).shuffle(mutants)
    return mutants

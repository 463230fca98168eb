"""What the judge reports: a fault, and counts of what was checked."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from texeltwin.reference.graph import Placement


@dataclass(frozen=True)
class Finding:
    # wrong value, wrong shape, wrong layout, stray write, stray read, missing barrier, over limit,
    # validation, raised, crashed, hung or device lost.
    kind: str
    message: str
    op: str = ""
    shader: str = ""
    # The graph value, and where it came from.
    value: str = ""
    origin: str = ""
    # The outputs of the nodes that the guilty shaders computed.
    covers: tuple[str, ...] = ()
    # Which of the case's steps.
    step: int = 0
    index: tuple[int, ...] | None = None
    # In a texture: (x, y, z), and the lane. In a buffer: the offset.
    texel: tuple[int, ...] | None = None
    lane: int | None = None
    offset: int | None = None
    got: float | None = None
    expected: float | None = None
    bound: float | None = None
    # For a black box: what is unusual about the case, once all that it can fail without is gone.
    traits: tuple[str, ...] = ()

    @property
    def symptom(self) -> str:
        """How it failed, whatever the op."""
        if self.kind not in ("raised", "validation"):
            return self.kind
        # Numbers and names such as t3 vary with the case. So may the rest of a driver's message.
        start = " ".join(self.message.split()[: 40 if self.op else 8])
        words = re.sub(r", line \d+:", ":", start).split()
        return f"{self.kind}: {' '.join(x for x in words if not any(map(str.isdigit, x)))}"

    @property
    def _needs(self) -> str:
        return f"with {', '.join(self.traits)}" if self.traits else ""

    @property
    def cause(self) -> str:
        """Findings that agree in this are taken to have one cause."""
        # A node's copies and prepacks come and go with its layout.
        files = [word for word in self.shader.split() if word.endswith(".comp")]
        main = [x for x in files if x not in ("copy.comp", "conv_prepack.comp")] or files
        return " ".join(filter(None, (self.symptom, self.op, *main[-1:], self._needs)))

    def __str__(self) -> str:
        shader = self.shader and f"in {self.shader}"
        where = " ".join(filter(None, (self.op, self.origin or self.value, shader, self._needs)))
        lines = [f"{self.kind}: {where}" if where else self.kind, self.message]
        places = {
            "index": self.index,
            "texel": self.texel,
            "lane": self.lane,
            "offset": self.offset,
        }
        if known := [f"{name} {x}" for name, x in places.items() if x is not None]:
            numbers = f": got {self.got}, expected {self.expected}" if self.got is not None else ""
            lines.append(
                f"step {self.step}, {', '.join(known)}{numbers}"
                + (f" ± {self.bound:.3g}" if self.bound else "")
            )
        return "\n  ".join(lines)


@dataclass
class Tally:
    graphs: int = 0
    nodes: int = 0
    executions: int = 0
    # Graphs that the backend declined. They are not among `graphs`, and never count as passes.
    unsupported: int = 0
    elements: int = 0
    # Of those elements, the ones that no bound could judge.
    unjudged: int = 0
    # How often each of these was reached: an op with its dtype, storage and packing; a shader; a
    # prepack method; a way of resizing.
    coverage: Counter[str] = field(default_factory=Counter)
    # By op, the largest share of its bound that the error of any accepted element took.
    bound_used: dict[str, float] = field(default_factory=dict)

    def note_share(self, op: str, share: float) -> None:
        self.bound_used[op] = max(share, self.bound_used.get(op, 0.0))

    def __iadd__(self, other: "Tally") -> Self:
        for name in (x.name for x in fields(self) if x.type is int):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.coverage.update(other.coverage)
        for op, share in other.bound_used.items():
            self.note_share(op, share)
        return self

    def plain(self) -> dict[str, Any]:
        return vars(self) | {"coverage": dict(sorted(self.coverage.items()))}


@dataclass
class Verdict:
    tally: Tally = field(default_factory=Tally)
    finding: Finding | None = None
    # Why the backend declined.
    unsupported: str = ""
    # With a finding: how the tensors seen up to it were stored.
    placements: Mapping[str, Placement] = field(default_factory=dict)

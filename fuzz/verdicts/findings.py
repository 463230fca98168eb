"""What the judge reports: a fault, and counts of what was checked."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from texeltwin.formats.case import Case
from texeltwin.fuzz.generate.tiers import Tier
from texeltwin.fuzz.verdicts.error_map import ErrorMap
from texeltwin.fuzz.verdicts.sharpness import Score
from texeltwin.reference.dtypes import DTYPES
from texeltwin.reference.graph import Placement
from texeltwin.reference.ops import OPS


@dataclass(frozen=True)
class Finding:
    # As docs/fuzzing.md lists them, such as "wrong value" or "crashed".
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
    # What else the reader should know.
    remark: str = ""

    @property
    def is_told(self) -> bool:
        """Its message says more about its cause than the data can."""
        return self.kind in ("raised", "validation", "declined", "aliasing")

    @property
    def is_fatal(self) -> bool:
        """It is a fault whatever the right answer may be."""
        return self.kind in ("crashed", "hung", "device lost")

    @property
    def symptom(self) -> str:
        """How it failed, whatever the op."""
        if not self.is_told:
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
        return "\n  ".join([*lines, self.remark] if self.remark else lines)


class FoundError(Exception):
    """Ends the judging of a case at its first fault."""

    def __init__(self, finding: Finding, draw: Callable[[], ErrorMap] | None = None) -> None:
        self.finding, self.draw = finding, draw


_COUNTERS = ("coverage", "release_coverage", "declined", "device_faults")


@dataclass
class Tally:
    graphs: int = 0
    nodes: int = 0
    executions: int = 0
    # Of the graphs, the large ones and the release builds. Some are both.
    large: int = 0
    release: int = 0
    # Graphs that the backend declined. They are not among `graphs`, and never count as passes.
    unsupported: int = 0
    # Those, by reason.
    declined: Counter[str] = field(default_factory=Counter)
    # Faults of the device that the backend worked around, with the number of graphs.
    device_faults: Counter[str] = field(default_factory=Counter)
    # Further runs of long sums, on data with sharp bounds.
    probes: int = 0
    # Elements of uploads and prepacked weights, which are compared bit for bit.
    stored: int = 0
    # Elements of results. Of those, the ones with no bound, and the ones with a weak one.
    elements: int = 0
    unjudged: int = 0
    weak: int = 0
    # How often each of these was reached: an op with its dtype, storage and packing; a shader; a
    # prepack method; a way of resizing.
    coverage: Counter[str] = field(default_factory=Counter)
    release_coverage: Counter[str] = field(default_factory=Counter)
    # By op, the largest share of its bound that the error of any accepted element took.
    bound_used: dict[str, float] = field(default_factory=dict)

    def add(self, score: Score) -> None:
        self.elements += score.elements
        self.unjudged += score.unjudged
        self.weak += score.weak

    @property
    def is_empty(self) -> bool:
        """Whether there were results, and no bound said much of any."""
        return self.weak + self.unjudged == self.elements > 0

    @property
    def worth(self) -> str:
        """What to show beside any verdict."""
        weak, unjudged = (x / max(self.elements, 1) for x in (self.weak, self.unjudged))
        return (
            f"{self.elements} elements compared, {weak:.2%} weakly judged, {unjudged:.2%} unjudged"
        )

    @property
    def device_notes(self) -> list[str]:
        """A sentence for each fault of the device that the backend worked around."""
        return [f"The device has a fault: {fault}" for fault in sorted(self.device_faults)]

    def in_tier(self, tier: Tier) -> "Tally":
        """That of one case, with what a release build reached kept apart."""
        counted = replace(self, large=self.graphs * tier.large, release=self.graphs * tier.release)
        if tier.release:
            counted.coverage, counted.release_coverage = Counter(), self.coverage
        return counted

    def note_share(self, op: str, share: float) -> None:
        self.bound_used[op] = max(share, self.bound_used.get(op, 0.0))

    def __iadd__(self, other: "Tally") -> Self:
        for name in (x.name for x in fields(self) if x.type is int):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in _COUNTERS:
            getattr(self, name).update(getattr(other, name))
        for op, share in other.bound_used.items():
            self.note_share(op, share)
        return self

    def plain(self) -> dict[str, Any]:
        counters = {x: dict(sorted(getattr(self, x).items())) for x in _COUNTERS}
        return vars(self) | counters


@dataclass
class Verdict:
    tally: Tally = field(default_factory=Tally)
    finding: Finding | None = None
    # Why the backend declined, and whether it had claimed to support the graph.
    unsupported: str = ""
    is_claimed: bool = False
    # With a finding: how the tensors seen up to it were stored.
    placements: Mapping[str, Placement] = field(default_factory=dict)
    # With a finding in a run that the judge added, such as a probe: the case that holds that run.
    case: Case | None = None
    # By the name of each result that passed.
    scores: dict[str, Score] = field(default_factory=dict)
    # Whether the backend let its storages and packings be checked.
    shows_layouts: bool = False

    @classmethod
    def declined(cls, reason: str, is_claimed: bool = False) -> Self:
        # Names and sizes vary with the case, and would make every reason a new one.
        kind = " ".join(re.sub(r"\S*\d\S*", _without_numbers, reason).split()[:20])
        tally = Tally(unsupported=1, declined=Counter([kind]))
        return cls(tally, unsupported=reason or "no reason given", is_claimed=is_claimed)

    @property
    def unjudged(self) -> list[str]:
        """The results that passed, but are not known to be right."""
        return [name for name, score in self.scores.items() if not score.is_judged]

    def held_to_claim(self) -> "Verdict":
        """Declining what it claims to support is a finding in a backend."""
        if not self.is_claimed:
            return self
        return replace(self, finding=Finding("declined", self.unsupported))


def _without_numbers(word: re.Match[str]) -> str:
    name = word[0].strip(".,:;()")
    return word[0] if name in OPS or name in DTYPES else "_"

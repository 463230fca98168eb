"""What the judge says of one case, and of one node in it."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from texeltwin.formats.case import Case
from texeltwin.fuzz.verdicts.finding import Finding, Kind
from texeltwin.fuzz.verdicts.sharpness import Score
from texeltwin.fuzz.verdicts.tally import Tally
from texeltwin.reference.dtypes import DTYPES, Shape
from texeltwin.reference.graph import Placement
from texeltwin.reference.ops import OPS


@dataclass(frozen=True)
class NodeResult:
    """How one result compared with the reference, given the inputs that the device had."""

    value: str
    # Several, if they were fused.
    ops: tuple[str, ...]
    origin: str
    shape: Shape
    dtype: str
    wrong: bool
    # The layout and shaders are known only if the backend can be observed.
    layout: str = ""
    shaders: tuple[str, ...] = ()
    error: float | None = None
    # The largest share of its bound that any element's error takes. Over 1 is a fault.
    share: float | None = None
    # The shares of its elements with a weak bound and with none, over all the runs.
    weak: float = 0
    unjudged: float = 0
    # Whether the bounds were narrow enough for a pass to mean that the result is right.
    judged: bool = True

    @property
    def ok(self) -> bool:
        return self.judged and not self.wrong

    @property
    def mark(self) -> str:
        return "WRONG" if self.wrong else "ok" if self.judged else "UNJUDGED"

    def scored(self, score: Score) -> "NodeResult":
        weak, unjudged = (x / max(score.elements, 1) for x in (score.weak, score.unjudged))
        return replace(self, weak=weak, unjudged=unjudged, judged=score.is_judged)


class Failure(NamedTuple):
    """A finding, with the case that shows it."""

    case: Case
    finding: Finding
    # How the backend stored the tensors that were observed before the fault.
    placements: Mapping[str, Placement] = {}

    def noted(self, **more: Any) -> Case:
        """The case to save, with a note of what was found."""
        size = {} if self.finding.error is None else {"error": str(self.finding.error)}
        return replace(self.case, note={"found": str(self.finding), **size, **more})

    def with_finding(self, **changes: Any) -> "Failure":
        return self._replace(finding=replace(self.finding, **changes))


@dataclass
class Verdict:
    tally: Tally = field(default_factory=Tally)
    finding: Finding | None = None
    # Why the backend declined, and whether it had claimed to support the graph.
    unsupported: str = ""
    is_claimed: bool = False
    placements: Mapping[str, Placement] = field(default_factory=dict)
    # If the fault came in a run that the judge added, such as a probe: the case with that run.
    added_case: Case | None = None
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

    def failure(self, judged: Case) -> Failure | None:
        """The finding, if there is one, with the case that shows it."""
        case = self.added_case or judged
        return Failure(case, self.finding, self.placements) if self.finding else None

    def held_to_claim(self) -> "Verdict":
        """The verdict with a finding, if the backend declined what it claims to support."""
        if not self.is_claimed:
            return self
        return replace(self, finding=Finding(Kind.DECLINED, self.unsupported))


Judge = Callable[[Case], Verdict]


def _without_numbers(word: re.Match[str]) -> str:
    name = word[0].strip(".,:;()")
    return word[0] if name in OPS or name in DTYPES else "_"

"""What checking a model gives."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from texeltwin.formats.case import Case
from texeltwin.fuzz.findings import Finding, Tally
from texeltwin.fuzz.sharpness import Score
from texeltwin.reference.dtypes import Shape

# Rounding to fp16 once costs about 0.02%, so an error of this size has another cause.
NOTABLE_DRIFT = 0.01


@dataclass(frozen=True)
class Row:
    """How one result compared with the reference, given the inputs that the device had."""

    value: str
    # Several, if they were fused.
    ops: tuple[str, ...]
    origin: str
    shape: Shape
    dtype: str
    wrong: bool
    # These two are known only of a backend that can be observed.
    layout: str = ""
    shaders: tuple[str, ...] = ()
    error: float | None = None
    # The largest share of its bound that any element's error takes. Over 1 is a fault.
    share: float | None = None
    # The shares of its elements with a weak bound and with none, over all the runs.
    weak: float = 0
    unjudged: float = 0
    # Whether its bounds were narrow enough for a pass to mean that it is right.
    judged: bool = True

    @property
    def ok(self) -> bool:
        return self.judged and not self.wrong

    @property
    def mark(self) -> str:
        return "WRONG" if self.wrong else "ok" if self.judged else "UNJUDGED"

    def scored(self, score: Score) -> "Row":
        weak, unjudged = (x / max(score.elements, 1) for x in (score.weak, score.unjudged))
        return replace(self, weak=weak, unjudged=unjudged, judged=score.is_judged)


@dataclass(frozen=True)
class Drift:
    """How one value in fp16 compared with the same in fp32, with all earlier rounding."""

    value: str
    op: str
    origin: str
    # The largest finite magnitude in fp32.
    peak: float
    # The root mean square of the difference, as a share of that of the fp32 values.
    error: float
    # How many elements are finite in fp32 alone.
    overflows: int

    @property
    def mark(self) -> str:
        return "OVERFLOW" if self.overflows else "LOSS" if self.error > NOTABLE_DRIFT else "ok"


@dataclass
class Report:
    device: str
    # The input shapes and integers of each run.
    runs: list[list[Shape | int]]
    findings: list[Finding] = field(default_factory=list)
    # By value, each from the run in which it was worst.
    rows: dict[str, Row] = field(default_factory=dict)
    drift: dict[str, Drift] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    # The smallest case that shows the backend's fault, and where it was saved.
    case: Case | None = None
    path: Path | None = None
    # The nodes after the fault, where the check stopped.
    unreached: list[str] = field(default_factory=list)
    # Why the check cannot vouch for the model, even with no finding.
    doubts: list[str] = field(default_factory=list)
    # What else could not be checked.
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not (self.findings or self.doubts)

    def __str__(self) -> str:
        verdict = "not a pass: " + "; ".join(self.doubts) if self.doubts else "no findings"
        return "\n".join([self.tally.worth, *(list(map(str, self.findings)) or [verdict])])

    def plain(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "devices": [self.device],
            "runs": self.runs,
            "findings": list(map(asdict, self.findings)),
            "case": self.path and str(self.path),
            "nodes": [{**asdict(x), "ok": x.ok} for x in self.rows.values()],
            "fp16": list(map(asdict, self.drift.values())),
            "elements": self.tally.elements,
            "weak": self.tally.weak,
            "unjudged": self.tally.unjudged,
            "probes": self.tally.probes,
            "doubts": self.doubts,
            "unreached": self.unreached,
            "notes": self.notes,
        }

"""What checking a model gives."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from texeltwin.formats.case import Case
from texeltwin.fuzz.findings import Finding, Tally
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
    ok: bool
    # The rest is known only of a backend that can be observed.
    layout: str = ""
    shaders: tuple[str, ...] = ()
    error: float | None = None
    # The largest share of its bound that any element's error takes. Over 1 is a fault.
    share: float | None = None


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
    # What else could not be checked.
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.findings

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings)) or "no findings"

    def plain(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "devices": [self.device],
            "runs": self.runs,
            "findings": list(map(asdict, self.findings)),
            "case": self.path and str(self.path),
            "nodes": list(map(asdict, self.rows.values())),
            "fp16": list(map(asdict, self.drift.values())),
            "elements": self.tally.elements,
            "unjudged": self.tally.unjudged,
            "unreached": self.unreached,
            "notes": self.notes,
        }

"""The result of checking a model."""

from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from texeltwin.formats.case import Case
from texeltwin.fuzz.checks.model.drift import TOLERANCE, Drift
from texeltwin.fuzz.printable import one_line, printable
from texeltwin.fuzz.verdicts.finding import Finding
from texeltwin.fuzz.verdicts.tally import Tally
from texeltwin.fuzz.verdicts.verdict import NodeResult
from texeltwin.reference.dtypes import Shape


def _worst[T](rows: Collection[T], count: int, key: Callable[[T], Any]) -> list[T]:
    """The `count` worst rows, in their own order. Of equally bad ones, the earlier are kept."""
    ranked = sorted(enumerate(rows), key=lambda x: key(x[1]), reverse=True)
    return [row for _, row in sorted(ranked[:count], key=lambda x: x[0])]


@dataclass
class Report:
    device: str
    # The input shapes and integers of each run.
    runs: list[list[Shape | int]]
    findings: list[Finding] = field(default_factory=list)
    # By the value's name, each from the run in which it was worst.
    rows: dict[str, NodeResult] = field(default_factory=dict)
    drift: dict[str, Drift] = field(default_factory=dict)
    # Each output's worst drift, by its number, and the error that outputs are allowed.
    output_drift: dict[int, Drift] = field(default_factory=dict)
    fp16_tolerance: float = TOLERANCE
    tally: Tally = field(default_factory=Tally)
    # The smallest case that shows the backend's fault, and where it was saved.
    case: Case | None = None
    path: Path | None = None
    # The backend's own files that show the fault, or None if it makes none.
    files: list[Path] | None = None
    # For a backend that runs program files: whether it ran the user's own, or which other.
    ran: str = ""
    # The nodes after the fault, where the check stopped.
    unreached: list[str] = field(default_factory=list)
    # Why the check cannot vouch for the model, even with no finding.
    doubts: list[str] = field(default_factory=list)
    # What else could not be checked.
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not (self.findings or self.doubts)

    @property
    def verdict(self) -> str:
        if not self.findings:
            return "no findings" if self.ok else one_line("not a pass: " + "; ".join(self.doubts))
        count = "1 finding" if len(self.findings) == 1 else f"{len(self.findings)} findings"
        named = (replace(x, origin=one_line(x.origin or x.value)) for x in self.findings)
        return "\n".join([f"failed: {count}", *map(str, named)])

    @property
    def accuracy(self) -> str:
        """A sentence on the output that fp16 does most harm to, or nothing without fp16."""
        if not self.output_drift:
            return ""
        number, worst = max(self.output_drift.items(), key=lambda x: x[1].severity)
        if worst.overflows:
            return f"In fp16, {worst.overflows} elements of output {number} stop being finite"
        allowed = f"{self.fp16_tolerance:.2%} is allowed"
        return f"In fp16, the worst output is off by {worst.error:.2%}, and {allowed}"

    def worst_rows(self, count: int) -> list[NodeResult]:
        return _worst(self.rows.values(), count, lambda x: (x.wrong, not x.ok, x.share or 0))

    def worst_drift(self, count: int) -> list[Drift]:
        """The blamed values, then the first lost ones, since the later may only inherit it."""
        blamed = {x.value for x in self.findings}
        return _worst(
            self.drift.values(), count, lambda x: (x.value in blamed, x.lost, x.lost or x.error)
        )

    def __str__(self) -> str:
        return printable(
            "\n".join(filter(None, (self.verdict, self.ran, self.accuracy, self.tally.summary)))
        )

    def plain(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "devices": [self.device],
            "ran": self.ran,
            "runs": self.runs,
            "findings": [x.plain() for x in self.findings],
            "case": self.path and str(self.path),
            "nodes": [{**asdict(x), "ok": x.ok} for x in self.rows.values()],
            "fp16": list(map(asdict, self.drift.values())),
            "fp16_outputs": list(map(asdict, self.output_drift.values())),
            "fp16_tolerance": self.fp16_tolerance,
            **self.tally.element_counts,
            "probes": self.tally.probes,
            "doubts": self.doubts,
            "unreached": self.unreached,
            "notes": self.notes,
        }

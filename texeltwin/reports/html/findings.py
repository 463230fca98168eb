"""What a page shows of each finding."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from texeltwin.backends.registry import Target
from texeltwin.formats.case import Case
from texeltwin.fuzz.checks.mismatch import data_lines
from texeltwin.fuzz.child_process.error_worker import ErrorWorker, has_map
from texeltwin.fuzz.verdicts.error_map import ErrorMap
from texeltwin.fuzz.verdicts.finding import Finding
from texeltwin.reference.errors import Error

MAX_MAPS = 20
MAX_LINES = 40


@dataclass
class Entry:
    finding: Finding
    case: Case | None = None
    replay: str = ""
    notes: list[str] = field(default_factory=list)
    # Or else why there is none, if this kind of finding can have one.
    error_map: ErrorMap | str = ""
    # The device that the map is from.
    mapped_on: str = ""

    def graph_lines(self) -> list[tuple[str, bool]]:
        """Each with whether it is to blame. Of a long graph, only those up to the blamed ones."""
        assert self.case
        names = tuple(f"{x}: " for x in (*self.finding.covers, self.finding.value))
        lines = [
            (line, line.removeprefix("input ").removeprefix("constant ").startswith(names))
            for line in str(self.case.graph).splitlines()
        ]
        last = max((i for i, (_, blamed) in enumerate(lines) if blamed), default=0)
        start = max(min(last + MAX_LINES // 4, len(lines)) - MAX_LINES, 0)
        before, after = start, max(len(lines) - start - MAX_LINES, 0)
        return [
            *[(f"… {before} more lines", False)] * bool(before),
            *lines[start : start + MAX_LINES],
            *[(f"… {after} more lines", False)] * bool(after),
        ]

    def data_lines(self) -> list[str]:
        assert self.case
        # A check's finding keeps the step of the whole model, whose cut-out case has only one.
        return list(data_lines(self.case, min(self.finding.step, len(self.case.steps) - 1)))


def add_error_maps(entries: Iterable[Entry], target: Target, timeout: float) -> None:
    """Whatever keeps a map from being made becomes a note: the findings matter more."""
    wanted = [(x, x.case) for x in entries if x.case and has_map(x.finding)]
    if not wanted:
        return
    reason = f"only the first {MAX_MAPS} are drawn"
    try:
        with ErrorWorker(target, timeout) as worker:
            for entry, case in wanted[:MAX_MAPS]:
                entry.error_map, entry.mapped_on = worker.error_map(case), worker.description
    except Error as error:
        reason = str(error).rstrip(".")
    for entry, _ in wanted:
        entry.error_map = entry.error_map or reason

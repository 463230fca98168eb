"""What reports show of a finding. The text, the JSON and the HTML are all made from this view."""

import shlex
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from texeltwin.backends.registry import Target
from texeltwin.formats.case import Case, load_case
from texeltwin.fuzz.campaign.results import Results
from texeltwin.fuzz.checks.mismatch import data_lines
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.gate.pyproject import replay_command
from texeltwin.fuzz.judge import judge
from texeltwin.fuzz.verdicts.error_map import ErrorMap
from texeltwin.fuzz.verdicts.finding import Finding, FoundError, Kind
from texeltwin.reference.errors import Error
from texeltwin.reference.protocol import Backend

MAX_MAPS = 20
MAX_LINES = 40


@dataclass
class FindingView:
    finding: Finding
    case: Case | None = None
    replay: str = ""
    notes: list[str] = field(default_factory=list)
    # What the JSON has beside the finding's own fields.
    facts: dict[str, Any] = field(default_factory=dict)
    # The error map and the device that it is from, or else why there is none.
    error_map: ErrorMap | str = ""
    mapped_on: str = ""

    def text(self) -> str:
        graph = [textwrap.indent(str(self.case.graph), "  ")] if self.case else []
        details = "\n".join([*graph, *self.notes, self.replay])
        return f"{self.finding}\n{textwrap.indent(details, '  ')}"

    def plain(self) -> dict[str, Any]:
        return {**self.finding.plain(), **self.facts, "replay": self.replay}

    def graph_lines(self) -> list[tuple[str, bool]]:
        """The graph's lines, each with whether it is to blame. A long one is cut around those."""
        assert self.case
        names = tuple(f"{x}: " for x in (*self.finding.covers, self.finding.value))
        lines = [
            (line, line.removeprefix("input ").removeprefix("constant ").startswith(names))
            for line in str(self.case.graph).splitlines()
        ]
        last = max((i for i, (_, blamed) in enumerate(lines) if blamed), default=0)
        start = max(min(last + MAX_LINES // 4, len(lines)) - MAX_LINES, 0)
        shown, after = lines[start : start + MAX_LINES], len(lines) - start - MAX_LINES
        head, tail = ([(f"… {n} more lines", False)] if n > 0 else [] for n in (start, after))
        return [*head, *shown, *tail]

    def data_lines(self) -> list[str]:
        assert self.case
        # A check's finding keeps the step of the whole model, whose cut-out case has only one.
        return list(data_lines(self.case, min(self.finding.step, len(self.case.steps) - 1)))


def campaign_view(results: Results, cause: str) -> FindingView:
    saved, count = results.findings[cause], results.occurrences[cause]
    view = FindingView(saved.finding, replay=replay_command(saved.path, results.settings.target))
    seen = f"seen {count} times, first after {saved.seconds:.1f} s"
    view.notes = [f"cause: {cause}", f"{seen}, but did not repeat" if saved.intermittent else seen]
    if files := results.reports.get(cause):
        script = next((["python", str(x)] for x in files[1:] if x.suffix == ".py"), [])
        view.notes.append(f"bug report: {shlex.join([*script, str(files[0])])}")
    elif cause in results.reports:
        view.notes.append("no bug report: the backend could not confirm the finding")
    try:
        view.case = load_case(saved.path)
    except (Error, OSError) as error:
        view.notes.append(f"the case cannot be read: {error}")
    view.facts = {
        "occurrences": count,
        "intermittent": saved.intermittent,
        "nodes": saved.size[0],
        "seconds": saved.seconds,
        "case": str(saved.path),
        "report": str(files[0]) if files else None,
    }
    return view


def _error_map(case: Case, backend: Backend) -> ErrorMap | str:
    maps: list[ErrorMap] = []
    judge(case, backend, show=maps.append)
    return maps[0] if maps else "the fault did not repeat on a second run"


def add_error_maps(views: Iterable[FindingView], target: Target, timeout: float) -> None:
    """Run each case again for its map. What goes wrong in that is a note: findings matter more."""
    kinds = (Kind.WRONG_VALUE, Kind.WRONG_LAYOUT)
    wanted = [x for x in views if x.case and x.finding.value and x.finding.kind in kinds]
    if not wanted:
        return
    reason = f"only the first {MAX_MAPS} are drawn"
    try:
        with ChildProcess(target, timeout, threads=True) as child:
            for view in wanted[:MAX_MAPS]:
                try:
                    view.error_map = child.call(_error_map, view.case)
                except FoundError as error:
                    view.error_map = f"the backend {error.finding.kind} on a second run"
                view.mapped_on = child.info.description
    except Error as error:
        reason = str(error).rstrip(".")
    for view in wanted:
        view.error_map = view.error_map or reason

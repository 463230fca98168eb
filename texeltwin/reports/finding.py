"""What reports show of a finding. The text, the JSON and the HTML are all made from this view."""

import functools
import shlex
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from texeltwin.backends.registry import Target
from texeltwin.formats.case import Case, load_case
from texeltwin.fuzz.campaign.results import Results
from texeltwin.fuzz.checks.mismatch import data_lines
from texeltwin.fuzz.checks.model.report import Report
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.gate.pyproject import replay_command
from texeltwin.fuzz.judge import judge
from texeltwin.fuzz.verdicts.error_map import ErrorMap
from texeltwin.fuzz.verdicts.finding import Finding, FoundError, Kind
from texeltwin.reference.errors import Error
from texeltwin.reference.protocol import Backend
from texeltwin.reports.pytorch import pytorch_lines

MAX_MAPS = 20
MAX_LINES = 40


@dataclass
class FindingView:
    finding: Finding
    case: Case | None = None
    path: Path | None = None
    replay: str = ""
    # The backend's own files that show it, the main one first, or None if it makes none.
    files: list[Path] | None = None
    notes: list[str] = field(default_factory=list)
    # What the JSON has beside the finding's own fields.
    facts: dict[str, Any] = field(default_factory=dict)
    # The error map and the device that it is from, or else why there is none.
    error_map: ErrorMap | str = ""
    mapped_on: str = ""

    def text(self) -> str:
        lines = (
            [x for x, _ in self.graph_lines()] + self.data_lines()[:MAX_LINES] if self.case else []
        )
        details = "\n".join(
            [*(f"  {x}" for x in lines), *self.notes, *self.pointers(), self.replay]
        )
        return f"{self.finding}\n{textwrap.indent(details, '  ')}"

    def pointers(self) -> list[str]:
        """Where its bug report is."""
        lines = (
            [f"to paste, with plain PyTorch: {self.markdown_path}"] if self.markdown_path else []
        )
        if self.files == []:
            return [*lines, "no bug report: the backend could not confirm the finding"]
        return [*lines, f"bug report: {self.script_command(Path)}"] if self.files else lines

    def script_command(self, shown: Callable[[Path], object]) -> str:
        assert self.files
        main, *rest = self.files
        script = next((["python", str(shown(x))] for x in rest if x.suffix == ".py"), [])
        return shlex.join([*script, str(shown(main))])

    @property
    def markdown_path(self) -> Path | None:
        return self.path.with_suffix(".md") if self.path and self.case else None

    @functools.cached_property
    def pytorch(self) -> str:
        if not (self.case and self.path):
            return ""
        step = len(self.case.steps) if self.finding.is_fatal else self.finding.step
        return pytorch_lines(self.case, self.path, step)

    def plain(self) -> dict[str, Any]:
        return {
            **self.finding.plain(),
            **self.facts,
            "replay": self.replay,
            "report": str(self.files[0]) if self.files else None,
            "markdown": self.markdown_path and str(self.markdown_path),
            "pytorch": self.pytorch,
        }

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
    saved, others, count = results.findings[cause], results.others[cause], results.seen(cause)
    replay = replay_command(saved.path, results.settings.target)
    view = FindingView(saved.finding, None, saved.path, replay, results.reports.get(saved.path))
    seconds = min(x.seconds for x in (saved, *others))
    seen = f"{saved.finding.rank}, seen {count} times, first after {seconds:.1f} s"
    view.notes = [f"cause: {cause}", f"{seen}, but did not repeat" if saved.intermittent else seen]
    for other in others:
        own = "" if other.finding.cause == cause else f" ({other.finding.cause})"
        view.notes.append(f"another case: {other.path}{own}")
    try:
        view.case = load_case(saved.path)
    except (Error, OSError) as error:
        view.notes.append(f"the case cannot be read: {error}")
    view.facts = {
        "occurrences": count,
        "intermittent": saved.intermittent,
        "nodes": saved.size[0],
        "seconds": seconds,
        "case": str(saved.path),
        "other_cases": {str(x.path): x.finding.cause for x in others},
    }
    return view


def check_views(report: Report, target: Target) -> list[FindingView]:
    """Only the first finding can have a case. The others are faults of the model itself."""
    views = [FindingView(finding) for finding in report.findings]
    if report.case:
        replay = replay_command(report.path, target) if report.path else ""
        views[0] = FindingView(report.findings[0], report.case, report.path, replay, report.files)
    return views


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

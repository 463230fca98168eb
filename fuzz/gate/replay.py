"""Replays a saved case, and holds what happens against the project's known failures."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from texeltwin.formats.case import Case, load_case
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.child_process.smoke_test import require_started
from texeltwin.fuzz.reduce.causes import isolate
from texeltwin.fuzz.settings import KnownFailure, Settings
from texeltwin.fuzz.verdicts.finding import Finding, Kind
from texeltwin.fuzz.verdicts.tally import Tally
from texeltwin.fuzz.verdicts.verdict import Verdict
from texeltwin.reference.errors import Error

# The cause to list for a case that a backend declines.
UNSUPPORTED = "unsupported"


class Grade(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    KNOWN = "known"
    # A known failure that now passes. It fails the gate, so that the list stays true.
    FIXED = "fixed"
    NOT_RUN = "not run"


@dataclass(frozen=True)
class Outcome:
    name: str
    grade: Grade
    # For a known failure, its reason.
    detail: str = ""
    finding: Finding | None = None
    seconds: float = 0
    tally: Tally = field(default_factory=Tally)


def _identity(path: Path) -> tuple[int, int]:
    """A key that is the same for every path to one file."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _against_known(name: str, verdict: Verdict, listed: Sequence[KnownFailure]) -> Outcome:
    finding = verdict.finding
    if finding or verdict.unsupported:
        causes = [None, finding.cause] if finding else []
        causes += [UNSUPPORTED] if not finding or finding.kind == Kind.DECLINED else []
        if entry := next((x for x in listed if x.cause in causes), None):
            return Outcome(name, Grade.KNOWN, entry.reason, finding)
        if not finding:
            return Outcome(name, Grade.NOT_RUN, f"{name} is not supported: {verdict.unsupported}")
        lines = [str(finding), f"cause: {finding.cause}"]
        lines += [f"it is listed with another cause: {x.cause}" for x in listed]
        return Outcome(name, Grade.FAILED, "\n  ".join(lines), finding)
    if entry := next((x for x in listed if not x.intermittent), None):
        detail = f"it passes, so take it off the known failures: {entry.reason}"
        return Outcome(name, Grade.FIXED, detail)
    return Outcome(name, Grade.PASSED)


class Gate:
    def __init__(self, child: ChildProcess, settings: Settings) -> None:
        self.child = child
        self._known: dict[tuple[int, int], list[KnownFailure]] = {}
        for entry in settings.known_on(child.info.description):
            self._known.setdefault(_identity(Path(entry.case)), []).append(entry)

    def _judge(self, case: Case) -> Verdict:
        return self.child.judge(case).held_to_claim()

    def _graded(self, path: Path) -> Outcome:
        try:
            case = load_case(path)
        except Error as error:
            return Outcome(str(path), Grade.NOT_RUN, str(error))
        require_started(self.child, verdict := self._judge(case))
        if self.child.info.is_black_box and (failure := verdict.failure(case)):
            # As a campaign does, so that both name the same cause.
            verdict.finding = isolate(failure, self._judge).finding
        listed = self._known.get(_identity(path), [])
        return replace(_against_known(str(path), verdict, listed), tally=verdict.tally)

    def replay(self, path: Path) -> Outcome:
        start = time.monotonic()
        return replace(self._graded(path), seconds=time.monotonic() - start)

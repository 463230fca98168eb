"""Replays a saved case, and holds what happens against the project's known failures."""

import time
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from texeltwin.formats.case import Case, load_case
from texeltwin.fuzz.batches import is_black_box
from texeltwin.fuzz.findings import Finding, Tally, Verdict
from texeltwin.fuzz.isolate import isolated
from texeltwin.fuzz.known import known_on
from texeltwin.fuzz.settings import Settings
from texeltwin.fuzz.start import require_started
from texeltwin.fuzz.worker import Worker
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


def _graded(path: Path, worker: Worker, settings: Settings) -> Outcome:
    name = str(path)
    try:
        case = load_case(path)
    except Error as error:
        return Outcome(name, Grade.NOT_RUN, str(error))

    def judge(case: Case) -> Verdict:
        return worker.judge(case).held_to_claim()

    verdict = first = judge(case)
    require_started(worker, verdict)
    if is_black_box(settings.target):  # As a campaign does, so that both give one cause.
        _, verdict = isolated(case, verdict, judge)
    return replace(_against_known(path, verdict, worker, settings), tally=first.tally)


def _against_known(path: Path, verdict: Verdict, worker: Worker, settings: Settings) -> Outcome:
    name = str(path)
    known = known_on(settings.known_failures, settings.backend, worker.description)
    listed = [x for x in known if path.samefile(x.case)]
    finding = verdict.finding
    if finding or verdict.unsupported:
        causes = [None, finding.cause] if finding else []
        causes += [UNSUPPORTED] if verdict.unsupported else []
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


def replay_case(path: Path, worker: Worker, settings: Settings) -> Outcome:
    start = time.monotonic()
    return replace(_graded(path, worker, settings), seconds=time.monotonic() - start)

"""Replays a saved case, and holds what happens against the project's known failures."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from texeltwin.formats.case import Case, load_case
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.child_process.smoke_test import require_started
from texeltwin.fuzz.reduce.causes import isolate
from texeltwin.fuzz.reduce.known import allows_error, completed, has_cause
from texeltwin.fuzz.settings import KnownFailure, Settings
from texeltwin.fuzz.verdicts.finding import Finding, Kind
from texeltwin.fuzz.verdicts.tally import Tally
from texeltwin.fuzz.verdicts.verdict import Verdict
from texeltwin.reference.errors import Error

# The cause to list for a case that a backend declines.
UNSUPPORTED = "unsupported"
# How many cases a remote backend gets in one batch.
_AT_ONCE = 16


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


def _names(entry: KnownFailure, finding: Finding | None) -> bool:
    """Whether the entry for a case names the way in which it failed, or was declined."""
    if entry.cause == UNSUPPORTED:
        return not finding or finding.kind == Kind.DECLINED
    return bool(
        finding and (entry.cause is None or has_cause(replace(entry, kernel=None), finding))
    )


def _against_known(name: str, verdict: Verdict, listed: Sequence[KnownFailure]) -> Outcome:
    finding = verdict.finding
    if finding or verdict.unsupported:
        named = [x for x in listed if _names(x, finding)]
        if entry := next((x for x in named if not finding or allows_error(x, finding)), None):
            return Outcome(name, Grade.KNOWN, entry.reason, finding)
        if not finding:
            return Outcome(name, Grade.NOT_RUN, f"{name} is not supported: {verdict.unsupported}")
        lines = [str(finding), f"cause: {finding.cause}"]
        lines += [f"it is listed with another cause: {x.cause}" for x in listed if x not in named]
        if named:
            lines.append(
                f"it is listed with a smaller error than {finding.error:.3g}: {named[0].reason}"
            )
        return Outcome(name, Grade.FAILED, "\n  ".join(lines), finding)
    if entry := next((x for x in listed if not x.intermittent), None):
        detail = f"it passes, so take it off the known failures: {entry.reason}"
        return Outcome(name, Grade.FIXED, detail)
    return Outcome(name, Grade.PASSED)


def _readable(paths: Sequence[Path]) -> Iterator[Case]:
    for path in paths:
        with contextlib.suppress(Error):
            yield load_case(path)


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
        listed = list(map(completed, self._known.get(_identity(path), [])))
        return replace(_against_known(str(path), verdict, listed), tally=verdict.tally)

    def replay_all(self, paths: Sequence[Path]) -> Iterator[Outcome]:
        for start in range(0, len(paths), _AT_ONCE):
            if self.child.info.is_remote:
                with self.child.prefetching(list(_readable(paths[start : start + _AT_ONCE]))):
                    pass
            yield from map(self.replay, paths[start : start + _AT_ONCE])

    def replay(self, path: Path) -> Outcome:
        start = time.monotonic()
        return replace(self._graded(path), seconds=time.monotonic() - start)

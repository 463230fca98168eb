"""What a campaign has found so far, gathered from its workers."""

import contextlib
import hashlib
import math
import re
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from texeltwin.formats.case import SUFFIX, Case, load_case
from texeltwin.fuzz.campaign.messages import Found, Message
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.generate.cases import ALL_OPS
from texeltwin.fuzz.generate.plan import combinations
from texeltwin.fuzz.settings import Settings
from texeltwin.fuzz.stopwatch import Work, timed
from texeltwin.fuzz.verdicts.finding import Finding, FoundError
from texeltwin.fuzz.verdicts.tally import Tally
from texeltwin.reference.files import write_atomically
from texeltwin.shaders import BUILT_IN, VARIANT_MACROS


@dataclass(frozen=True)
class Saved:
    finding: Finding
    path: Path
    size: tuple[int, ...]
    intermittent: bool
    # When its cause was first seen, in seconds into the campaign.
    seconds: float


def _bug_report(case: Case, name: str, backend: Any) -> dict[str, bytes]:
    with timed(Work.SLOW):
        return dict(backend.bug_report(case.graph, [x for x in case.steps if x is not None], name))


class Results:
    """Keeps the smallest case of each cause, on disk from the moment that it arrives."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.out, self.ops = settings, settings.out, settings.ops or ALL_OPS
        self.tally = Tally()
        self.devices: list[str] = []
        self.findings: dict[str, Saved] = {}
        self.occurrences: Counter[str] = Counter()
        # By cause: how often each known failure came up, and the reason that it is listed with.
        self.known: Counter[str] = Counter()
        self.reasons: dict[str, str] = {}
        # The gateways whose workers died.
        self.lost: list[str] = []
        self.interrupted = False
        # What ended the campaign early, or kept it from starting.
        self.error: str | None = None
        # By cause: the files of its bug report, or none if the backend could not confirm it.
        self.reports: dict[str, list[Path]] = {}
        self._has_bug_report = False
        self._start = time.monotonic()
        self._seconds: float | None = None
        self._earlier = set(self.out.glob(f"*{SUFFIX}"))

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start if self._seconds is None else self._seconds

    def stop(self, seconds: float) -> None:
        self._seconds = seconds

    def receive(self, message: Message) -> None:
        if "device" in message and message["device"] not in self.devices:
            self.devices.append(message["device"])
        if "tally" in message:
            self.tally += Tally.from_plain(message["tally"])
        if "found" in message:
            self._save(message["found"])
        self._has_bug_report |= message.get("has_bug_report", False)
        self.occurrences.update(message.get("seen", {}))
        self.known.update(message.get("known", {}))
        self.reasons |= message.get("reasons", {})
        self.lost += message.get("lost", [])

    def _save(self, found: Found) -> None:
        finding, data, size = (
            Finding.from_plain(found["finding"]),
            found["case"],
            tuple(found["size"]),
        )
        kept = self.findings.get(finding.cause)
        if kept and kept.size < size:
            return
        # Named by its contents, so that it never replaces the case of another campaign.
        words = re.findall(r"\w+", f"{finding.kind} {finding.op}")
        path = self.out / f"{'-'.join(words)}-{hashlib.sha256(data).hexdigest()[:8]}{SUFFIX}"
        write_atomically(path, data)
        seconds = min(found.get("seconds", self.seconds), kept.seconds if kept else math.inf)
        self.findings[finding.cause] = Saved(finding, path, size, found["intermittent"], seconds)
        if kept and kept.path != path and kept.path not in self._earlier:
            kept.path.unlink(missing_ok=True)

    def finish(self) -> None:
        """Stop the clock, and put the backend's files for a bug report beside each case."""
        self.stop(self.seconds)
        if not (self._has_bug_report and self.findings):
            return
        with ChildProcess(self.settings.target, self.settings.timeout) as child:
            for cause, saved in self.findings.items():
                files = {}
                with contextlib.suppress(FoundError):  # The case may crash the hook too.
                    files = child.call(_bug_report, load_case(saved.path), saved.path.stem)
                self.add_report(cause, files)

    def add_report(self, cause: str, files: Mapping[str, bytes]) -> None:
        self.reports[cause] = [self.out / Path(name).name for name in files]
        for path, data in zip(self.reports[cause], files.values()):
            write_atomically(path, data)

    def unreached(self) -> list[str]:
        """The combinations of op, dtype, storage and packed dim that no result had."""
        wanted, reached = combinations(self.ops), self.tally.coverage.combinations
        return [" ".join(map(str, x)) for x in wanted if x not in reached]

    def unreached_shaders(self) -> list[str]:
        """The shaders, and the variants of the tiled ones, that never ran."""
        ran = [name.split() for name in self.tally.coverage.shaders]
        files = sorted(path.name for path in BUILT_IN.glob("*.comp"))
        wanted = [(x, "") for x in files] + [
            (x, kind.lower()) for x in files if "tiled" in x for kind in VARIANT_MACROS
        ]
        missing = [
            (x, kind)
            for x, kind in wanted
            if not any(x in words and kind in " ".join(words) for words in ran)
        ]
        return [f"{x} {kind}".strip() for x, kind in missing]

"""What a campaign has found so far, gathered from its workers."""

import hashlib
import math
import re
import time
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path

from texeltwin.formats.case import SUFFIX
from texeltwin.fuzz.campaign.messages import Found, Message
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.child_process.bug_report import bug_report, write_beside
from texeltwin.fuzz.generate.cases import ALL_OPS
from texeltwin.fuzz.generate.plan import combinations
from texeltwin.fuzz.reduce.roots import roots
from texeltwin.fuzz.settings import Settings
from texeltwin.fuzz.verdicts.finding import Finding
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
    # Which of its cause's different cases it is.
    slot: int = 0

    @property
    def merit(self) -> tuple[int, tuple[int, ...]]:
        """The case to show is the lowest: the one that matters most, and then the smallest."""
        return self.finding.rank.order, self.size


class Results:
    """Keeps the best few cases of each cause, on disk from the moment that it arrives."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.out, self.ops = settings, settings.out, settings.ops or ALL_OPS
        self.tally = Tally()
        self.devices: list[str] = []
        # By cause and slot, in the order that they were found.
        self.saved: dict[tuple[str, int], Saved] = {}
        # By the cause of each finding's best case, the gravest first: that case, and its others.
        self.findings: dict[str, Saved] = {}
        self.others: dict[str, list[Saved]] = {}
        self.occurrences: Counter[str] = Counter()
        # By cause: how often each known failure came up, and the reason that it is listed with.
        self.known: Counter[str] = Counter()
        self.reasons: dict[str, str] = {}
        # The gateways whose workers died.
        self.lost: list[str] = []
        self.interrupted = False
        # What ended the campaign early, or kept it from starting.
        self.error: str | None = None
        # By a case's path: the files of its bug report, or none if the backend cannot confirm it.
        self.reports: dict[Path, list[Path]] = {}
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
        finding, data = Finding.from_plain(found["finding"]), found["case"]
        key = finding.cause, found.get("slot", 0)
        # Named by its contents, so that it never replaces the case of another campaign.
        words = re.findall(r"\w+", f"{finding.kind} {finding.op}")
        path = self.out / f"{'-'.join(words)}-{hashlib.sha256(data).hexdigest()[:8]}{SUFFIX}"
        kept = self.saved.get(key)
        seconds = min(found.get("seconds", self.seconds), kept.seconds if kept else math.inf)
        new = Saved(finding, path, tuple(found["size"]), found["intermittent"], seconds, key[1])
        is_repeat = any(x.path == path for other, x in self.saved.items() if other != key)
        if is_repeat or (kept and kept.merit < new.merit):
            return
        write_atomically(path, data)
        self.saved[key] = new
        if kept and kept.path != path and kept.path not in self._earlier:
            kept.path.unlink(missing_ok=True)
        self._merge_and_rank()

    def _merge_and_rank(self) -> None:
        by_root: dict[Hashable, list[Saved]] = {}
        root_by_cause = roots(x.finding for x in self.saved.values())
        for saved in sorted(self.saved.values(), key=lambda x: x.merit):
            by_root.setdefault(root_by_cause[saved.finding.cause], []).append(saved)
        # Within a rank, the plainest failure is the one that users are likeliest to meet.
        ranked = sorted(
            by_root.values(),
            key=lambda x: (x[0].merit[0], len(x[0].finding.traits), x[0].finding.cause),
        )
        self.findings = {best.finding.cause: best for best, *_ in ranked}
        self.others = {best.finding.cause: others for best, *others in ranked}

    def seen(self, cause: str) -> int:
        """How often a finding came up, under any of its causes."""
        return sum(
            self.occurrences[x] for x in {cause, *(x.finding.cause for x in self.others[cause])}
        )

    def finish(self) -> None:
        """Stop the clock, and put the backend's bug report beside each finding's case."""
        self.stop(self.seconds)
        if not (self._has_bug_report and self.findings):
            return
        with ChildProcess(self.settings.target, self.settings.timeout) as child:
            for saved in self.findings.values():
                self.add_report(saved.path, bug_report(child, saved.path))

    def add_report(self, case: Path, files: Mapping[str, bytes]) -> None:
        self.reports[case] = write_beside(case, files)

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

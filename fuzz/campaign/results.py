"""What a campaign has found so far, gathered from its workers."""

import hashlib
import math
import re
import shlex
import time
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from texeltwin.backends.registry import Target, executorch_runtime
from texeltwin.formats.case import SUFFIX, load_case
from texeltwin.fuzz.campaign.runner import Campaign
from texeltwin.fuzz.child_process.worker import WITNESS, Worker
from texeltwin.fuzz.gate.pyproject import find_settings
from texeltwin.fuzz.generate.plan import combinations
from texeltwin.fuzz.verdicts.finding import Finding
from texeltwin.fuzz.verdicts.tally import Tally
from texeltwin.reference.files import write_atomically
from texeltwin.shaders import BUILT_IN, VARIANT_MACROS


def replay_command(path: Path, target: Target) -> str:
    """It names whatever differs from the defaults, or from the project's settings."""
    words, defaults = ["texeltwin", "replay", str(path)], (Target(), find_settings().target)
    for name, value in asdict(target).items():
        if value is not None and any(value != getattr(x, name) for x in defaults):
            flag = f"--{name}" if value else f"--no-{name}"
            words += [flag] if isinstance(value, bool) else [f"--{name}", str(value)]
    return shlex.join(words)


@dataclass(frozen=True)
class Saved:
    finding: Finding
    path: Path
    size: tuple[int, ...]
    intermittent: bool
    # When its cause was first seen, in seconds into the campaign.
    seconds: float


class Results:
    """Keeps the smallest case of each cause, on disk from the moment that it arrives."""

    def __init__(self, campaign: Campaign, out: Path) -> None:
        self.campaign, self.out = campaign, out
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
        # What ended it early, or kept it from starting.
        self.error: str | None = None
        # By cause, for ExecuTorch: its .pte, or None if eager PyTorch did not confirm it.
        self.reports: dict[str, Path | None] = {}
        self._start = time.monotonic()
        self._seconds: float | None = None
        self._earlier = set(out.glob(f"*{SUFFIX}"))

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start if self._seconds is None else self._seconds

    def stop(self, seconds: float) -> None:
        self._seconds = seconds

    def receive(self, message: dict[str, Any]) -> None:
        """Take in a worker's news, which may have any of these parts."""
        if "device" in message and message["device"] not in self.devices:
            self.devices.append(message["device"])
        if "tally" in message:
            self.tally += Tally.from_plain(message["tally"])
        if "finding" in message:
            self._save(message)
        self.occurrences.update(message.get("seen", {}))
        self.known.update(message.get("known", {}))
        self.reasons |= message.get("reasons", {})
        self.lost += message.get("lost", [])

    def _save(self, message: dict[str, Any]) -> None:
        finding, data, size = (
            Finding.from_plain(message["finding"]),
            message["case"],
            tuple(message["size"]),
        )
        kept = self.findings.get(finding.cause)
        if kept and kept.size < size:
            return
        # Named by its contents, so that it never replaces the case of another campaign.
        words = re.findall(r"\w+", f"{finding.kind} {finding.op}")
        path = self.out / f"{'-'.join(words)}-{hashlib.sha256(data).hexdigest()[:8]}{SUFFIX}"
        write_atomically(path, data)
        seconds = min(message.get("seconds", self.seconds), kept.seconds if kept else math.inf)
        self.findings[finding.cause] = Saved(finding, path, size, message["intermittent"], seconds)
        if kept and kept.path != path and kept.path not in self._earlier:
            kept.path.unlink(missing_ok=True)

    def finish(self) -> None:
        """Stop the clock. Beside each case that ExecuTorch fails, put a bug report's files."""
        self.stop(self.seconds)
        which = executorch_runtime(self.campaign.target.backend)
        if not (which and self.findings):
            return
        from texeltwin.backends.executorch import ExecuTorchBackend
        from texeltwin.fuzz.campaign.bug_report import write_report

        backend = ExecuTorchBackend(*which)
        with Worker(WITNESS, self.campaign.timeout) as witness:
            for cause, saved in self.findings.items():
                case, path = load_case(saved.path), saved.path.with_suffix(".pte")
                # What crashes ExecuTorch may crash PyTorch too, and must not do so in this process.
                is_safe = not (saved.finding.is_fatal and witness.judge(case).finding)
                confirmed = is_safe and write_report(case, backend.serialize(case.graph), path)
                self.reports[cause] = path if confirmed else None

    def unreached(self) -> list[str]:
        """The combinations of op, dtype, storage and packed dim that no result had."""
        wanted, reached = combinations(self.campaign.ops), self.tally.coverage.combinations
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

    def plain(self) -> dict[str, Any]:
        findings = [
            {
                **asdict(saved.finding),
                "cause": cause,
                "occurrences": self.occurrences[cause],
                "intermittent": saved.intermittent,
                "nodes": saved.size[0],
                "seconds": saved.seconds,
                "case": str(saved.path),
                "report": str(self.reports[cause]) if self.reports.get(cause) else None,
                "replay": replay_command(saved.path, self.campaign.target),
            }
            for cause, saved in self.findings.items()
        ]
        return {
            "seed": self.campaign.seed,
            "devices": self.devices,
            "seconds": self.seconds,
            "interrupted": self.interrupted,
            "error": self.error,
            "lost_workers": self.lost,
            "findings": findings,
            "known": [
                {"cause": cause, "reason": self.reasons[cause], "occurrences": count}
                for cause, count in sorted(self.known.items())
            ],
            **self.tally.plain(),
            "unreached": self.unreached(),
            "unreached_shaders": self.unreached_shaders(),
        }

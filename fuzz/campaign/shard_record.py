"""The record that a shard leaves beside its cases, for `shards.py` to merge."""

import contextlib
import json
from dataclasses import asdict
from typing import Any

from texeltwin.fuzz.campaign.fingerprint import fingerprint
from texeltwin.fuzz.campaign.results import Results
from texeltwin.fuzz.settings import Settings
from texeltwin.reference.errors import MALFORMED, Error
from texeltwin.reference.files import write_atomically

NAME = "shard-{}-of-{}.json"
Record = dict[str, Any]


def identity(record: Record) -> dict[str, Any]:
    """What decides which cases run, on what, and which findings count. All shards share it."""
    settings = Settings.from_plain(record["campaign"])
    names = (
        "seed",
        "examples",
        "seconds",
        "ops",
        "sizes",
        "data",
        "backend",
        "validate",
        "arithmetic",
    )
    known = {(x.cause, x.backend, x.device) for x in settings.known_failures if x.cause}
    return {name: getattr(settings, name) for name in names} | {
        "number of shards": settings.shard[1],
        "known failures": known,
        # An older record tells only where its shaders were.
        **record.get("fingerprint", {"shaders": settings.shaders}),
    }


def attempts(record: Record) -> list[Record]:
    """Each run of the shard in its folder that still counts, the latest last."""
    return [*record.get("earlier", []), record | {"earlier": []}]


class Recorder:
    """Keeps the record up to date with the findings, so that no kill and no retry loses one."""

    def __init__(self, results: Results) -> None:
        self._results, self._path = results, results.out / NAME.format(*results.settings.shard)
        self._fingerprint: dict[str, str] = {}
        self._earlier: list[Record] = []
        self._written = dict(results.saved)
        with contextlib.suppress(Error):  # Bad shaders stop the campaign too, which records that.
            self._fingerprint = fingerprint(results.settings.target)
        with contextlib.suppress(FileNotFoundError, *MALFORMED):
            self._earlier = self._still_failing(json.loads(self._path.read_bytes()))
        if self._earlier:
            self.write(finished=False)
        else:
            self._path.unlink(missing_ok=True)  # An old one would pass for this run's.

    def _still_failing(self, old: Record) -> list[Record]:
        """Earlier runs of this very campaign, with the findings whose cases are still here."""
        out, ours = self._results.out, identity(self._record())
        runs = [
            run | {"findings": [x for x in run["findings"] if (out / x["path"]).is_file()]}
            for run in attempts(old)
        ]
        return [run for run in runs if run["findings"] and identity(run) == ours]

    def _record(self) -> Record:
        results = self._results
        return {
            "campaign": results.settings.plain(),
            "fingerprint": self._fingerprint,
            "devices": results.devices,
            "seconds": results.seconds,
            "interrupted": results.interrupted,
            "error": results.error,
            # This is a Message, and each finding is a Found but for its case.
            "counts": {
                "tally": results.tally.plain(),
                "seen": results.occurrences,
                "known": results.known,
                "reasons": results.reasons,
                "lost": results.lost,
            },
            # Named by the file alone, since the folder will be copied elsewhere.
            "findings": [asdict(x) | {"path": x.path.name} for x in results.saved.values()],
            "reports": {
                saved.finding.cause: [x.name for x in results.reports[saved.path]]
                for saved in results.findings.values()
                if saved.path in results.reports
            },
            "earlier": self._earlier,
        }

    def update(self) -> None:
        if self._written != self._results.saved:
            self.write(finished=False)

    def write(self, finished: bool) -> None:
        record = self._record() | ({} if finished else {"error": "it did not finish"})
        write_atomically(self._path, json.dumps(record, indent=1).encode())
        self._written = dict(self._results.saved)

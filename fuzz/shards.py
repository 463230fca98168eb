"""The record that a shard leaves beside its cases, and merging those of a whole campaign."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from texeltwin.formats.case import load_case
from texeltwin.fuzz.batches import Campaign
from texeltwin.fuzz.results import Results
from texeltwin.reference.errors import MALFORMED, Error, require
from texeltwin.reference.files import write_atomically

_RECORD = "shard-{}-of-{}.json"
_RUNNER = "run_finding.py"


def record_path(results: Results) -> Path:
    return results.out / _RECORD.format(*results.campaign.shard)


def write_record(results: Results) -> None:
    record = {
        "campaign": results.campaign.plain(),
        "devices": results.devices,
        "seconds": results.seconds,
        "interrupted": results.interrupted,
        "error": results.error,
        # This and each finding are messages for `Results.receive`.
        "counts": {
            "tally": results.tally.plain(),
            "seen": results.occurrences,
            "known": results.known,
            "reasons": results.reasons,
            "lost": results.lost,
        },
        # Named by the file alone, since the folder will be copied elsewhere.
        "findings": [asdict(x) | {"path": x.path.name} for x in results.findings.values()],
        "confirmed": {cause: bool(path) for cause, path in results.reports.items()},
    }
    write_atomically(record_path(results), json.dumps(record, indent=1).encode())


def _identity(campaign: Campaign) -> dict[str, Any]:
    """What the shards of one campaign have in common."""
    shared = {x: getattr(campaign, x) for x in ("seed", "examples", "seconds", "ops", "sizes")}
    return shared | {"backend": campaign.target.backend, "number of shards": campaign.shard[1]}


def _add(results: Results, record: dict[str, Any], folder: Path) -> None:
    for device in record["devices"]:
        results.receive({"device": device})
    results.receive(record["counts"])
    results.interrupted |= record["interrupted"]
    for saved in record["findings"]:
        path = folder / Path(saved["path"]).name
        load_case(path)  # A damaged one must not take the place of a good one.
        finding = {k: tuple(x) if isinstance(x, list) else x for k, x in saved["finding"].items()}
        results.receive(saved | {"finding": finding, "case": path.read_bytes()})


def _copy_reports(results: Results, record: dict[str, Any], folder: Path) -> None:
    """The files for bug reports on ExecuTorch, which this host may not be able to make."""
    for cause, confirmed in record["confirmed"].items():
        kept = results.findings[cause].path
        if (folder / kept.name).exists():
            results.reports[cause] = kept.with_suffix(".pte") if confirmed else None
            for name in (f"{kept.stem}.pte", f"{kept.stem}.npz", _RUNNER) * confirmed:
                write_atomically(results.out / name, (folder / name).read_bytes())


def merge(folders: Sequence[Path], out: Path) -> Results:
    """A shard that is missing, or that could not finish, is the result's `error`."""
    paths = [x for folder in folders for x in sorted(folder.rglob(_RECORD.format("*", "*")))]
    require(paths, f"no results of `texeltwin fuzz --shard` in {', '.join(map(str, folders))}")
    try:
        records, campaigns = {}, {}
        for path in paths:
            records[path] = json.loads(path.read_bytes())
            campaigns[path] = Campaign.from_plain(records[path]["campaign"])
            for what, value in _identity(campaigns[path]).items():
                same = value == _identity(campaigns[paths[0]])[what]
                require(same, f"{paths[0]} and {path} are of two campaigns: they differ in {what}")
        # A shard that ran twice on the same devices counts once: by its longer run, if one failed.
        paths.sort(key=lambda x: records[x]["counts"]["tally"]["graphs"])
        chosen = {(campaigns[x].shard[0], *sorted(records[x]["devices"])): x for x in paths}
        results, errors = Results(replace(campaigns[paths[0]], shard=(1, 1)), out), []
        for (number, *_), path in sorted(chosen.items()):
            _add(results, records[path], path.parent)
            errors += [f"shard {number}: {x}" for x in [records[path]["error"]] if x]
        for path in chosen.values():
            _copy_reports(results, records[path], path.parent)
        results.stop(max(records[x]["seconds"] for x in chosen.values()))
    except MALFORMED as error:
        raise Error(f"{path} is damaged, or is from another version: {error!r}") from None
    count = campaigns[paths[0]].shard[1]
    missing = set(range(1, count + 1)) - {key[0] for key in chosen}
    errors += [f"shard {number}/{count} is missing" for number in sorted(missing)]
    results.error = "\n".join(errors) or None
    return results

"""Merges the records of a campaign's shards."""

import contextlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from texeltwin.formats.case import load_case
from texeltwin.fuzz.campaign.fingerprint import differences
from texeltwin.fuzz.campaign.results import Results
from texeltwin.fuzz.campaign.shard_record import NAME, Record, attempts, identity
from texeltwin.fuzz.settings import Settings
from texeltwin.reference.errors import MALFORMED, Error, require


class _Attempt(NamedTuple):
    """One run of one shard."""

    path: Path
    record: Record
    # Whether it finished, and how many graphs it checked. The best attempt has the highest.
    merit: tuple[bool, int]


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        raise Error(f"{path} is damaged, or is from another version: {error!r}") from None


def _by_shard(paths: Sequence[Path]) -> dict[tuple[int, tuple[str, ...]], list[_Attempt]]:
    """Every attempt in these records, by its shard's number and its devices."""
    shards, first = defaultdict(list), None
    for path in paths:
        with _reading(path):
            for record in attempts(json.loads(path.read_bytes())):
                first = first or identity(record)
                what = differences(first, identity(record))
                require(
                    not what, f"{paths[0]} and {path} are of two campaigns: they differ in {what}"
                )
                finished = not (record["error"] or record["interrupted"])
                merit = (finished, int(record["counts"]["tally"]["graphs"]))
                key = (int(record["campaign"]["shard"][0]), tuple(sorted(record["devices"])))
                shards[key].append(_Attempt(path, record, merit))
    return dict(sorted(shards.items()))


def _add_findings(results: Results, record: Record, folder: Path) -> None:
    for saved in record["findings"]:
        path = folder / Path(saved["path"]).name
        load_case(path)  # A damaged one must not take the place of a good one.
        results.receive({"found": saved | {"case": path.read_bytes()}})


def _add_shard(results: Results, runs: Sequence[_Attempt]) -> Record:
    """Add the findings of every attempt and the counts of the best, and give its record."""
    seen: Counter[str] = Counter()
    for path, record, _ in runs:
        with _reading(path):
            _add_findings(results, record, path.parent)
            seen |= Counter(record["counts"]["seen"])
    path, best, _ = max(runs, key=lambda x: x.merit)
    with _reading(path):
        for device in best["devices"]:
            results.receive({"device": device})
        results.receive(best["counts"] | {"seen": seen})
        results.interrupted |= best["interrupted"]
        results.stop(max(results.seconds, best["seconds"]))
    return best


def _copy_reports(results: Results, record: Record, folder: Path) -> None:
    """Copy the bug report of each case that was kept, since this host may not have the backend."""
    for cause, names in record.get("reports", {}).items():
        saved = results.findings.get(cause)
        if saved and (folder / saved.path.name).exists():
            results.add_report(saved.path, {x: (folder / Path(x).name).read_bytes() for x in names})


def merge(folders: Sequence[Path], out: Path) -> Results:
    """Merge the shards in these folders. One that is missing or unfinished sets the `error`."""
    paths = [x for folder in folders for x in sorted(folder.rglob(NAME.format("*", "*")))]
    require(paths, f"no results of `texeltwin fuzz --shard` in {', '.join(map(str, folders))}")
    shards = _by_shard(paths)
    every = [x for runs in shards.values() for x in runs]
    settings = Settings.from_plain(every[0].record["campaign"])
    results, errors, count = (
        Results(replace(settings, shard=(1, 1), out=out)),
        [],
        settings.shard[1],
    )
    results.stop(0)
    for (number, _), runs in shards.items():
        if error := _add_shard(results, runs)["error"]:
            errors.append(f"shard {number}: {error}")
    for path, record, _ in every:
        with _reading(path):
            _copy_reports(results, record, path.parent)
    missing = set(range(1, count + 1)) - {number for number, _ in shards}
    errors += [f"shard {number}/{count} is missing" for number in sorted(missing)]
    results.error = "\n".join(errors) or None
    return results

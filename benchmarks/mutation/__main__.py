"""Counts the shader mutants that the default campaign finds, and those that today's practice does.

    python -m benchmarks.mutation --mutants 300 --seed 1 --json mutants.json

Run it on lavapipe: a mutant may write anywhere, or never end. A mutant that does not compile is
replaced by another. Times are from the start of the campaign, and include compiling.
"""

import argparse
import contextlib
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.mutation import baseline
from benchmarks.mutation.mutants import shuffled
from texeltwin.backends.registry import Target, open_backend
from texeltwin.fuzz import campaign
from texeltwin.fuzz.campaign.results import Results
from texeltwin.fuzz.settings import Settings
from texeltwin.reference.errors import ShaderError


def first_finding(shaders, seed, seconds, shrink):
    """The saved finding, or None. Raises ShaderError for a mutant that does not compile."""
    options = {"shaders": shaders, "shrink_seconds": shrink, "out": shaders / "findings"}
    results = Results(Settings(seed, seconds, max_findings=1, **options))
    campaign.run(results)
    return next(iter(results.findings.values()), None)


def baseline_catches(shaders, suite):
    command, environment = (
        [sys.executable, "-m", "benchmarks.mutation.baseline", shaders],
        {"LP_NUM_THREADS": "0"},
    )
    with contextlib.suppress(subprocess.TimeoutExpired):
        done = subprocess.run(
            command, input=suite, capture_output=True, timeout=120, env=os.environ | environment
        )
        return done.returncode != 0
    return True


def try_mutant(mutant, seed, options, suite):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, mutant.file).write_text(mutant.text())
        try:
            saved = first_finding(Path(folder), seed, options.seconds, options.shrink_seconds)
        except ShaderError:
            return None
        found = saved and {
            "seconds": saved.seconds,
            "nodes": saved.size[0],
            "cause": saved.finding.cause,
        }
        return {
            **mutant._asdict(),
            "found": found,
            "baseline": suite and baseline_catches(folder, suite),
        }


def summarize(records):
    found = [record["found"] for record in records if record["found"]]
    median = statistics.median(x["seconds"] for x in found)
    print(f"campaign: {len(found)} of {len(records)} found, median {median:.1f} s")
    print(f"{sum(x['nodes'] <= 3 for x in found)} of them shrunk to 3 nodes or fewer")
    print(
        f"baseline: {sum(bool(record['baseline']) for record in records)} of {len(records)} found"
    )
    for record in records:
        if not record["found"]:
            print(f"survived: {record['file']}:{record['line']}")
            print(f"  - {record['before'].strip()}\n  + {record['after'].strip()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mutants", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--shrink-seconds", type=float, default=0.5)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--no-baseline", action="store_true")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    skip = () if open_backend(Target()).device.limits.cooperative else ("cooperative.glsl",)
    skip += ("checked.glsl",)  # It is part of the judge, and no part of what ships.
    suite = None if options.no_baseline else pickle.dumps(baseline.suite())
    with tempfile.TemporaryDirectory() as folder:
        mutants = shuffled(options.seed, skip)
        Path(folder, mutants[0].file).write_text(
            mutants[0]._replace(after=mutants[0].before).text()
        )
        if suite and baseline_catches(folder, suite):
            sys.exit("the baseline fails on the shaders as they are")
    records = []
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        # Every campaign has one seed, so that its cases' unchanged pipelines are in the caches.
        for future in [
            pool.submit(try_mutant, mutant, options.seed, options, suite) for mutant in mutants
        ]:
            records += filter(None, [future.result()])
            if options.json:
                options.json.write_text(json.dumps(records, indent=1))
            if len(records) == options.mutants:
                break
        summarize(records)
        pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()

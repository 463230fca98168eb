"""The rate of a campaign on one worker and on two, each held to a core with its child process.

    python -m benchmarks.workers --seconds 30

Rates are over the whole command's time, so they pay for starting and stopping. Linux only.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def rate(cores, seconds):
    pinned = [["taskset", "-c", str(core), sys.executable] for core in cores]
    gateways = [f"--tx=popen//python={shlex.join(x)}" for x in pinned] if len(cores) > 1 else []
    with tempfile.TemporaryDirectory() as folder:
        # The controller gets no core of its own.
        command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, "-m", "texeltwin"]
        options = ["--seed=1", f"--seconds={seconds}", "--json=result.json", *gateways]
        start = time.perf_counter()
        subprocess.run([*command, "fuzz", *options], cwd=folder, check=True, stdout=subprocess.PIPE)
        elapsed = time.perf_counter() - start
        result = json.loads(Path(folder, "result.json").read_text())
    graphs = result["graphs"]
    print(f"{len(cores)} on {result['devices'][0]}: {graphs} graphs in {elapsed:.1f} s", flush=True)
    return graphs / elapsed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    first, second = sorted(os.sched_getaffinity(0))[:2]
    print("Warming the caches, with the cases that the timed runs will reach")
    rate([first, second], 1.5 * options.seconds)
    print("Timing")
    pairs = [
        (rate([first], options.seconds), rate([first, second], options.seconds))
        for _ in range(options.repeats)
    ]
    one, two = map(statistics.median, zip(*pairs))
    print(f"Medians: {one:.1f} graphs/s on one worker, {two:.1f} on two, {two / one:.2f} times")

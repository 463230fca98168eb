"""A command with the flags of ExecuTorch's `executor_runner`, which runs the reference.

`--fault` makes it fail on any program with an `abs`, unless that is the smallest one there is.
"""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import texeltwin as tt

parser = argparse.ArgumentParser()
for flag in ("model_path", "data_path", "method_name", "inputs", "output_file", "fault"):
    parser.add_argument(f"--{flag}")
parser.add_argument("--num_executions", type=int, default=1)
parser.add_argument("--server_mode", action="store_true")
flags = parser.parse_args()

# Only a path's suffix tells the loader that it holds weights.
folder = Path(flags.output_file).parent.parent / "loaded"
folder.mkdir(exist_ok=True)
for path, name in ((flags.model_path, "m.pte"), (flags.data_path, "m.ptd")):
    (folder / name).unlink(missing_ok=True)
    if path:
        (folder / name).symlink_to(path)
graph = tt.load(folder / "m.pte")
is_hit = any(x.op == "abs" for x in graph.nodes) and graph.inputs[0].shape != (4,)
fault = flags.fault if is_hit else None
if fault == "crash":
    os.kill(os.getpid(), signal.SIGFPE)
if fault == "hang":
    time.sleep(600)
if fault == "lost":
    sys.exit("vkQueueSubmit returned VK_ERROR_DEVICE_LOST")

program = tt.compile(graph, "reference")
for run, _ in enumerate(sys.stdin if flags.server_mode else range(flags.num_executions)):
    files = zip(flags.inputs.split(","), graph.inputs)
    outputs = program(*(np.fromfile(path, x.dtype).reshape(x.shape) for path, x in files))
    for i, x in enumerate(outputs):
        is_wrong = fault == "wrong" or (fault == "second" and run > 0)
        (-1 - x if is_wrong else x).tofile(f"{flags.output_file}-{i}.bin")

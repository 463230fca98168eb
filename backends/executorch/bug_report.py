"""A finding in ExecuTorch as files for a bug report, which do not need texeltwin."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from texeltwin.backends.torch.module import GraphModule, as_tensors
from texeltwin.reference.errors import DataError
from texeltwin.reference.graph import Graph
from texeltwin.reference.interpreter import run_with_bounds
from texeltwin.reference.protocol import Arguments

_SCRIPT = Path(__file__).with_name("run_finding.py")


def report_files(
    graph: Graph, runs: Sequence[Arguments], name: str, program: bytes
) -> dict[str, bytes]:
    """The program, its data and a script, or nothing if eager PyTorch misses the bounds too."""
    module = GraphModule(graph)
    arrays: dict[str, Any] = {"runs": len(runs), "inputs": len(graph.inputs)}
    for run, arguments in enumerate(runs):
        inputs = as_tensors(arguments)
        try:
            expected, _ = run_with_bounds(graph, arguments)
            eager = [x.numpy() for x in module(*inputs)]
        except (DataError, RuntimeError, IndexError):
            return {}  # Invalid data has no true result, and PyTorch lacks some kernels.
        arrays |= {f"run{run}_input{i}": x.numpy() for i, x in enumerate(inputs)}
        for i, (true, got) in enumerate(zip(expected, eager)):
            if not true.accepts(got).all():
                return {}
            parts = {"expected": true.value, "bound": true.error, "eager": got}
            arrays |= {f"run{run}_{part}{i}": x for part, x in parts.items()}
    np.savez_compressed(data := io.BytesIO(), **arrays)
    files = {f"{name}.pte": program, f"{name}.npz": data.getvalue()}
    return files | {_SCRIPT.name: _SCRIPT.read_bytes()}

"""A finding in ExecuTorch as files for a bug report, which do not need texeltwin."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from texeltwin.backends.executorch.program import Executable, method_inputs
from texeltwin.backends.torch.module import GraphModule, as_tensors
from texeltwin.formats.executorch.program import dim_order
from texeltwin.reference.arithmetic import Arithmetic
from texeltwin.reference.errors import DataError
from texeltwin.reference.graph import Graph
from texeltwin.reference.interpreter import Estimates, run_with_bounds
from texeltwin.reference.protocol import Arguments

_SCRIPT = Path(__file__).with_name("run_finding.py")


def report_files(
    graph: Graph,
    runs: Sequence[Arguments],
    name: str,
    program: Executable,
    arithmetic: Arithmetic = Arithmetic(),
    libraries: Sequence[Path] = (),
) -> dict[str, bytes]:
    """The program, its data and a script, or nothing if eager PyTorch misses the bounds too."""
    module, state, declared = GraphModule(graph), Estimates(), program.signature.inputs
    arrays: dict[str, Any] = {"runs": len(runs), "inputs": len(declared), "method": program.method}
    arrays["libraries"] = np.array([str(Path(x).absolute()) for x in libraries], str)
    arrays |= {
        f"order{i}": np.array(dim_order(x), int)
        for i, x in enumerate(declared)
        if x.kind == "Tensor"
    }
    arrays["numbers"] = np.array([i for i, x in enumerate(declared) if x.kind != "Tensor"], int)
    for run, arguments in enumerate(runs):
        try:
            expected, state = run_with_bounds(graph, arguments, state, step=arithmetic.estimate)
            eager = [x.numpy() for x in module(*as_tensors(arguments))]
        except (DataError, RuntimeError, IndexError):
            return {}  # Invalid data has no true result, and PyTorch lacks some kernels.
        inputs = enumerate(method_inputs(declared, arguments))
        arrays |= {f"run{run}_input{i}": x for i, x in inputs if x is not None}
        for i, (true, got) in enumerate(zip(expected, eager)):
            if not true.accepts(got).all():
                return {}
            parts = {"expected": true.value, "bound": true.error, "eager": got}
            arrays |= {f"run{run}_{part}{i}": x for part, x in parts.items()}
    np.savez_compressed(data := io.BytesIO(), **arrays)
    files = {f"{name}.pte": program.data, f"{name}.npz": data.getvalue()}
    files |= {f"{name}.ptd": program.weights} if program.weights else {}
    return files | {_SCRIPT.name: _SCRIPT.read_bytes()}

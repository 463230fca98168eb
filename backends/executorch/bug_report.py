"""A finding in ExecuTorch as files for a bug report, which do not need texeltwin."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from texeltwin.backends.torch_module import GraphModule, as_tensors
from texeltwin.formats.case import Case
from texeltwin.reference.errors import DataError
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.files import write_atomically
from texeltwin.reference.interpreter import Values, estimate, walk

RUNNER = Path(__file__).with_name("run_finding.py")


def write_report(case: Case, program: bytes, path: Path) -> bool:
    """Write the .pte to `path`, with its .npz and the runner beside it.

    Does so, and says so, only if eager PyTorch confirms the finding by meeting the same bounds.
    """
    graph, module = case.graph, GraphModule(case.graph)
    arrays: dict[str, Any] = {"runs": len(case.steps), "inputs": len(graph.inputs)}
    for run, step in enumerate(case.steps):
        arguments = step or ()
        inputs = as_tensors(arguments)
        try:
            values = Values(graph, arguments, Estimate.exact)
            expected, _ = walk(graph, graph.infer(arguments), values, estimate)
            eager = [x.numpy() for x in module(*inputs)]
        except (DataError, RuntimeError, IndexError):
            return False  # Invalid data has no true result, and PyTorch lacks some kernels.
        arrays |= {f"run{run}_input{i}": x.numpy() for i, x in enumerate(inputs)}
        for i, (true, got) in enumerate(zip(expected, eager)):
            if not true.accepts(got).all():
                return False
            parts = {"expected": true.value, "bound": true.error, "eager": got}
            arrays |= {f"run{run}_{name}{i}": x for name, x in parts.items()}
    np.savez_compressed(data := io.BytesIO(), **arrays)
    write_atomically(path, program)
    write_atomically(path.with_suffix(".npz"), data.getvalue())
    write_atomically(path.with_name(RUNNER.name), RUNNER.read_bytes())
    return True

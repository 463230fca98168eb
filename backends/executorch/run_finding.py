"""Runs a .pte on the inputs in the .npz of the same name, and shows where its outputs are wrong.

Usage: python run_finding.py NAME.pte [LIBRARY...]. It needs only NumPy, PyTorch and ExecuTorch.
A LIBRARY is a separately built delegate. By default, those that showed the fault are loaded.
`expected` is the true result, `bound` is how far rounding can explain, `eager` is eager PyTorch's.
"""

import ctypes
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch


def argument(data: Any, run: int, i: int) -> Any:
    """A tensor in the dim order that the program wants, a number, or None."""
    array = data.get(f"run{run}_input{i}")
    if array is None or i in data.get("numbers", ()):
        return None if array is None else array.item()
    order = data.get(f"order{i}", range(array.ndim))
    return torch.from_numpy(array.transpose(order).copy().transpose(np.argsort(order)))


def main(path: Path, libraries: Sequence[str] = ()) -> bool:
    from executorch.runtime import Runtime

    # The defaults are for the files of an older report in the same folder.
    data = {"method": "forward", "libraries": (), **np.load(path.with_suffix(".npz"))}
    runtime, weights, failed = Runtime.get(), path.with_suffix(".ptd"), False
    for library in libraries or data["libraries"]:
        ctypes.CDLL(str(Path(library).absolute()), ctypes.RTLD_GLOBAL)
    program = runtime.load_program(path, data_path=weights if weights.exists() else None)
    method = program.load_method(str(data["method"]))
    for run in range(data["runs"]):
        outputs = method.execute([argument(data, run, i) for i in range(data["inputs"])])
        for i, output in enumerate(x for x in outputs if x is not None):
            got, names = torch.as_tensor(output).numpy(), ("expected", "bound", "eager")
            expected, bound, eager = (data[f"run{run}_{name}{i}"] for name in names)
            if (got.shape, got.dtype) != (eager.shape, eager.dtype):
                print(
                    f"run {run}, output {i}: {got.dtype}{got.shape}, not {eager.dtype}{eager.shape}"
                )
                return True
            with np.errstate(invalid="ignore"):
                near = (abs(got.astype(float) - expected) <= bound) & (bound > 0)
            same = (got == expected) | (np.isnan(got) & np.isnan(expected))
            wrong = np.argwhere(~(same | near | (bound == np.inf)))
            print(f"run {run}, output {i}: {len(wrong)} of {got.size} elements are wrong")
            for at in map(tuple, wrong[:5].tolist()):
                true = f"{expected[at]} ± {bound[at]:.3g}"
                print(f"  {at}: got {got[at]}, eager {eager[at]}, true {true}")
            failed |= len(wrong) > 0
    return failed


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))

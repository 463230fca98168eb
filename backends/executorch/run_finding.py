"""Runs a .pte on the inputs in the .npz of the same name, and shows where its outputs are wrong.

Usage: python run_finding.py NAME.pte. It needs only NumPy, PyTorch and ExecuTorch.
`expected` is the true result, `bound` is how far rounding can explain, `eager` is eager PyTorch's.
"""

import sys
from pathlib import Path

import numpy as np
import torch


def main(path: Path) -> bool:
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path)
    method, data, failed = program.load_method("forward"), np.load(path.with_suffix(".npz")), False
    for run in range(data["runs"]):
        inputs = [torch.tensor(data[f"run{run}_input{i}"]) for i in range(data["inputs"])]
        for i, output in enumerate(method.execute(inputs)):
            got, names = output.numpy(), ("expected", "bound", "eager")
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
    sys.exit(main(Path(sys.argv[1])))

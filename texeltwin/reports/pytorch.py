"""A case as a few lines of plain PyTorch, which print what its outputs should be."""

import json
import re
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from texeltwin.formats.case import Case
from texeltwin.formats.torch_source import IMPORTS, model_source, variables
from texeltwin.reference.dtypes import Array

# A larger tensor is read from the case's file, which NumPy opens as it does an .npz.
_MAX_ELEMENTS = 128
_HELPERS = {
    "within(": "within = lambda value, low, high: value",
    "sym_formula(": "from texeltwin.reference.ops.symbolic import sym_formula",
}


def _literal(x: Array) -> str:
    dtype = "" if x.dtype == np.float32 else f", dtype=torch.{x.dtype}"
    if not x.size:
        return f"torch.empty({x.shape}{dtype})"
    text = np.array2string(
        x, sys.maxsize, separator=", ", threshold=sys.maxsize, formatter={"all": str}
    )
    text = re.sub(r"-?(inf|nan)", r'float("\g<0>")', " ".join(text.split()))
    return f"torch.tensor({text}{dtype})"


def _lines(case: Case, path: Path, last_step: int) -> Iterator[str]:
    graph, names, model = case.graph, variables(case.graph), model_source(case.graph)
    with zipfile.ZipFile(path) as archive:
        index = json.loads(archive.read("case.json"))
    entries = index.get("constants", {}) | {x["name"]: x["start"] for x in index.get("states", ())}

    def tensor(x: Array | int, entry: str | None) -> str:
        if isinstance(x, int) or x.size <= _MAX_ELEMENTS:
            return str(x) if isinstance(x, int) else _literal(x)
        if entry:
            return f"torch.from_numpy(np.load({path.name!a})[{entry!a}])"
        return f"torch.ones({x.shape}, dtype=torch.{x.dtype})  # Its values are in the .pte."

    yield from (line for call, line in _HELPERS.items() if call in model)
    yield from (f"{names[k]} = {tensor(x, entries.get(k))}" for k, x in graph.arrays.items())
    yield f"\n{model}\n"
    for step, stored in zip(case.steps[: last_step + 1], index["steps"]):
        if step is None:
            yield from (
                f"{names[x.name]} = {tensor(x.start, entries.get(x.name))}" for x in graph.states
            )
        else:
            yield f"print(model({', '.join(map(tensor, step, stored))}))"


def pytorch_lines(case: Case, path: Path, last_step: int) -> str:
    """The code, up to the step that fails. `path` is the case's file."""
    body = "\n".join(_lines(case, path, last_step)).lstrip("\n")
    imports = f"import numpy as np\n{IMPORTS}" if "np.load" in body else IMPORTS
    return f"{imports}\n\n{body}"

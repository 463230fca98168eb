"""The layout answers computed by ExecuTorch's own functions and shaders."""

import json
import math
from pathlib import Path

import numpy as np

DATA = Path(__file__).parents[1] / "data"


def rows(table):
    lines = (DATA / "layout-tables" / f"{table}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def counting(sizes, dtype="float32"):
    return np.arange(1, math.prod(sizes) + 1).astype(dtype).reshape(sizes)

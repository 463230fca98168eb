"""The sample files with PyTorch's answers, and ways to damage, craft and write such files."""

import contextlib
import io
import itertools
import json
import random
import re
import warnings
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import texeltwin as tt
from texeltwin.backends.registry import Target, open_backend
from texeltwin.formats.executorch import write_vulkan, write_xnnpack
from texeltwin.formats.executorch.write import to_pte
from texeltwin.fuzz.generate.seeded import ENTROPY_BYTES, CaseDrawer, Recipe
from texeltwin.reference import DataError, Options, UnsupportedError
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.interpreter import Values, estimate, walk
from texeltwin.reference.ops import OPS

DATA = Path(__file__).parents[1] / "data"
CORPUS = DATA / "corpus"
WRITABLE = {
    "vulkan": sorted(write_vulkan.OPS & OPS.keys()),
    "xnnpack": sorted(write_xnnpack.OPS),
}


class Sample(NamedTuple):
    path: Path
    rtol: float
    atol: float

    def __str__(self):
        return f"{self.path.parent.name}{self.path.suffix}"

    def runs(self):
        """The inputs and PyTorch's outputs of each run, in order."""
        with np.load(self.path.with_name("io.npz")) as file:
            arrays = dict(file)

        def side(prefix):
            keys = (f"{prefix}{i}" for i in itertools.count())
            return [arrays[key] for key in itertools.takewhile(arrays.__contains__, keys)]

        count = sum(key.endswith("_out0") for key in arrays)
        assert count
        return [(side(f"run{run}_in"), side(f"run{run}_out")) for run in range(count)]

    def assert_answers(self, run):
        for inputs, expected in self.runs():
            outputs = run(inputs)
            assert len(outputs) == len(expected)
            for got, want in zip(outputs, expected):
                np.testing.assert_allclose(got, want, self.rtol, self.atol, strict=True)


SAMPLES = [
    Sample(path, case["rtol"], case["atol"])
    for folder in (CORPUS, DATA / "hard-cases", DATA / "exported")
    for case in json.loads((folder / "index.json").read_text())["cases"]
    for path in sorted((folder / case["name"]).glob("model.pt[e2]"))
]


def sample(name):
    return next(x for x in SAMPLES if str(x) == name)


def program(graph, backend="reference"):
    """Generic pipelines are shared between graphs, which makes small ones quick."""
    compiled = open_backend(Target(backend)).compile(graph, Options(specialized=()))
    return contextlib.closing(compiled)


def load_bytes(folder, data, name="model.pte", **options):
    (folder / name).write_bytes(data)
    return tt.load(folder / name, **options)


def rezipped(data, change):
    result = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(data)) as old,
        zipfile.ZipFile(result, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new,
    ):
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return result.getvalue()


def _with_one_token_changed(text, rng):
    tokens = list(re.finditer(rb'-?\d+(?=[,\]}])|"\w+"|true|false|null', text))
    token, odd = rng.choice(tokens), [b"-1", b"0", b"1073741824", b"1e99", b"null", b"[]", b"{}"]
    other = rng.choice([rng.choice(odd), rng.choice(tokens)[0]])
    return text[: token.start()] + other + text[token.end() :]


def damaged(data, rng):
    """Cut short, or with a few bits, bytes or whole words changed."""
    if data.startswith(b"PK") and rng.random() < 0.7:  # Otherwise a checksum catches nearly all.
        end = rng.choice(["model.json", "weights_config.json"])
        return rezipped(
            data, lambda name, x: _with_one_token_changed(x, rng) if name.endswith(end) else x
        )
    if rng.random() < 0.15:
        return data[: rng.randrange(len(data))]
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4, 16])):
        at, kind = rng.randrange(len(data)), rng.random()
        if kind < 0.4:
            data[at] ^= 1 << rng.randrange(8)
        elif kind < 0.8:
            data[at] = rng.choice([0, 1, 2, 0x7F, 0x80, 0xFF, rng.randrange(256)])
        else:
            word = rng.choice([2**32 - 1, 2**31, 2**31 - 1, 2**30, 2**24, 2**16])
            data[at & ~3 : (at & ~3) + 4] = word.to_bytes(4, "little")
    return bytes(data)


def loads_or_refuses(path):
    """Whether it loads. Anything raised but `tt.Error` is passed on."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            tt.load(path)
    except tt.Error as error:
        if "MemoryError" in str(error):  # It was refused, but only after asking for too much.
            raise
        return False
    return True


def expected(graph, arguments):
    """The outputs' true values and bounds."""
    values = Values(graph, arguments, Estimate.exact)
    return walk(graph, graph.infer(arguments), values, estimate)[0]


def written(delegate, op):
    """The fuzzer's cases of one op that can be written: each one's graph, runs and .pte.

    Runs with an empty input are left out, since a .pte cannot say that a dim of size 1 varies.
    """
    drawer, rng = CaseDrawer([op]), random.Random(op)
    for _ in range(2000):
        case = drawer.draw(Recipe(rng.randbytes(ENTROPY_BYTES), None))
        steps = [step for step in case.steps if step and all(map(np.size, step))]
        with contextlib.suppress(UnsupportedError, DataError):
            data = to_pte(case.graph, delegate)
            if steps or not case.graph.inputs:
                yield case.graph, [(x, expected(case.graph, x)) for x in steps or [[]]], data

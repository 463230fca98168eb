"""Today's practice: a few fixed shapes for each op, inputs in [0, 1), and `allclose`.

It exits 1 at the first mismatch. As in ExecuTorch's op tests, each op runs alone at the size that
it was built for, in several storages and packings, with a tolerance of 1e-5, or 1e-2 in fp16.
"""

import functools
import pickle
import random
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from texeltwin.backends.registry import Target, open_backend
from texeltwin.reference import DataError, Options

SHAPES_PER_OP = 3
LAYOUTS = (("buffer", 0), ("texture_3d", 0), ("texture_3d", 2))


def _in_unit_interval(array, rng):
    is_float = isinstance(array, np.ndarray) and array.dtype.kind == "f"
    return rng.random(array.shape).astype(array.dtype) if is_float else array


@functools.cache
def suite():
    """(graph, arguments, expected outputs) for each test. It is the same on every call."""
    from texeltwin.fuzz.generate.cases import Combination
    from texeltwin.fuzz.generate.seeded import ENTROPY_BYTES, CaseDrawer, Recipe
    from texeltwin.reference.ops import OPS

    tests, source, rng = [], random.Random(0), np.random.default_rng(0)
    for name, op in OPS.items():
        drawer, wanted = CaseDrawer([name]), len(tests) + SHAPES_PER_OP
        while len(tests) < wanted:
            # The last of each op's tests is in its second dtype.
            focus = Combination(name, op.dtypes[len(tests) == wanted - 1], "buffer", 0)
            case = drawer.draw(Recipe(source.randbytes(ENTROPY_BYTES), focus))
            if len(case.graph.nodes) > 1 or len(case.steps) > 1 or case.graph.states:
                continue
            constants = {key: _in_unit_interval(x, rng) for key, x in case.graph.constants.items()}
            graph = replace(case.graph, constants=constants, placements={})
            arguments = [_in_unit_interval(x, rng) for x in case.steps[0]]
            try:
                expected = (
                    open_backend(Target("reference")).compile(graph, Options()).run(arguments)
                )
            except DataError:
                continue
            if expected[0].size > 8:
                tests.append((graph, arguments, expected))
    return tests


def passes(tests, shaders):
    backend = open_backend(Target(shaders=shaders))
    for graph, arguments, expected in tests:
        for storage, packed_dim in LAYOUTS:
            with closing(
                backend.compile(graph, Options(storage, packed_dim, specialized=()))
            ) as program:
                outputs = program.run(arguments)
            for got, want in zip(outputs, expected):
                tolerance = 1e-2 if want.dtype == "float16" else 1e-5
                if not np.allclose(got, want, tolerance, tolerance, equal_nan=True):
                    print(f"mismatch in\n{graph}")
                    return False
    return True


if __name__ == "__main__":
    # The suite comes on standard input, since drawing it takes longer than running it.
    sys.exit(not passes(pickle.load(sys.stdin.buffer), Path(sys.argv[1])))

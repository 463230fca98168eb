"""Small graphs by hand, and ways to run them."""

import subprocess
import sys

import numpy as np

from texeltwin.formats.case import Case
from texeltwin.fuzz.judge import judge
from texeltwin.reference import Graph, Input, Node, Options


def chain(inputs, *steps, constants=None, **fields):
    """Each step is (op, operands, attrs). Results are named y0, y1, ...; the last is the output."""
    declared = tuple(Input(name, str(x.dtype), x.shape) for name, x in inputs.items())
    nodes = tuple(
        Node(op, tuple(operands), f"y{i}", attrs) for i, (op, operands, attrs) in enumerate(steps)
    )
    return Graph(declared, nodes, (nodes[-1].output,), constants or {}, **fields)


def conv_attrs(**changes):
    plain = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1), "output_padding": (0, 0)}
    return plain | {"transposed": False, "groups": 1} | changes


def whole(*shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def assert_right(backend, graph, *runs, **options):
    """Gives the verdict, for its coverage."""
    verdict = judge(Case(graph, Options(poison=True, **options), runs), backend)
    assert not verdict.finding, str(verdict.finding)
    assert not verdict.unsupported
    return verdict


def texeltwin(*arguments, **options):
    command = [sys.executable, "-m", "texeltwin", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)

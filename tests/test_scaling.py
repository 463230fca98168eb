"""The work of compiling and checking grows about as fast as the graph, and no faster."""

import itertools
import random
import sys

import numpy as np
import pytest

import texeltwin as tt
from texeltwin.accelerated.vulkan.offsets import arrange
from texeltwin.backends.registry import Target, open_backend
from texeltwin.formats.case import Case
from texeltwin.fuzz.checks.model.drift import TOLERANCE, drift
from texeltwin.fuzz.judge import judge
from texeltwin.fuzz.judge.overlap import overlaps
from texeltwin.fuzz.judge.probes import pieces
from texeltwin.reference import Graph, Input, Node, Options
from texeltwin.reference.rewrite import in_precision

X = np.ones((2, 4), np.float32)
# For eight times the size, linear work takes 8 times the lines, and quadratic work up to 64.
GROWTH = 12


def lines_run(function, *arguments):
    """How many lines of Python a call runs, which unlike its time is the same on every run."""
    count = itertools.count()

    def trace(*_):
        next(count)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(before)
    return next(count)


LIVES = {
    "nested": lambda i, count, rng: (i, 2 * count - i),
    "sliding": lambda i, count, rng: (i, i + count // 4),
    "random": lambda i, count, rng: tuple(sorted(rng.choices(range(count), k=2))),
    "short among long": lambda i, count, rng: (i, i + 2 if i % 3 else count),
}


def blocks(kind, count):
    rng = random.Random(0)
    needs = [(rng.randrange(1, 10**5), rng.choice([256, 1024])) for _ in range(count)]
    return needs, [LIVES[kind](i, count, rng) for i in range(count)]


@pytest.mark.parametrize("kind", LIVES)
def test_placing_blocks_costs_n_log_n(kind):
    small, large = (lines_run(arrange, *blocks(kind, count)) for count in (1000, 8000))
    assert large < 2 * 8 * small


@pytest.mark.parametrize("kind", LIVES)
def test_many_blocks_never_overlap_and_waste_little(kind):
    needs, lives = blocks(kind, 3000)
    starts, (first, last) = np.array(arrange(needs, lives)), np.array(lives).T
    sizes, alignments = np.array(needs).T
    ends = starts + sizes
    meet = (first[:, None] <= last) & (first <= last[:, None])
    overlap = (starts[:, None] < ends) & (starts < ends[:, None])
    assert (meet & overlap).sum() == len(needs)  # Each with itself.
    assert not (starts % alignments).any()
    peak = max(sizes[(first <= step) & (step <= last)].sum() for step in first)
    assert ends.max() < 1.3 * peak


def test_a_block_that_is_never_used_takes_no_room():
    assert arrange([(512, 256), (256, 256)], [(2**31, -1), (0, 3)]) == [0, 0]


def u_net(depth):
    """Every result on the way down is read again on the way up."""
    down = [Node("sin", (f"d{i}",), f"d{i + 1}") for i in range(depth)]
    up = [
        Node("maximum", (f"d{depth + i}", f"d{depth - 1 - i}"), f"d{depth + i + 1}")
        for i in range(depth)
    ]
    return Graph((Input("d0", "float32", X.shape),), (*down, *up), (up[-1].output,))


def compile_it(graph):
    with tt.compile(graph) as model:
        assert model.program.memory.peak_bytes >= len(graph.nodes) // 2 * X.nbytes


def judge_it(graph):
    assert not judge(Case(graph, Options(poison=True), ([X],)), open_backend(Target())).finding


def compare_it(graph):
    assert len(list(drift(graph, in_precision(graph, "fp16"), [[X]], TOLERANCE))) > len(graph.nodes)


@pytest.mark.parametrize("work", [compile_it, judge_it, compare_it])
def test_many_live_tensors_cost_no_more_each(work):
    work(u_net(4))  # Builds the pipelines.
    small, large = (lines_run(work, u_net(depth)) for depth in (200, 1600))
    assert large < GROWTH * small


def wide(count):
    """Independent nodes with a weight each, and all of them outputs."""
    nodes = tuple(Node("maximum", ("x", f"w{i}"), f"y{i}") for i in range(count))
    weights = {f"w{i}": X * i for i in range(count)}
    return Graph((Input("x", "float32", X.shape),), nodes, tuple(x.output for x in nodes), weights)


@pytest.mark.parametrize("backend", ["vulkan", "reference"])
def test_judging_many_outputs_and_weights_costs_no_more_for_each(backend):
    def work(graph):
        case = Case(graph, Options(specialized=(), poison=True), ([X],))
        assert not judge(case, open_backend(Target(backend))).finding

    work(wide(4))
    small, large = (lines_run(work, wide(count)) for count in (100, 800))
    assert large < GROWTH * small


def test_cutting_out_many_long_sums_costs_no_more_for_each():
    def work(count):
        nodes = [Node("matmul", ("x", f"w{i}", None), f"y{i}", {"alpha": 1}) for i in range(count)]
        weights = {f"w{i}": np.ones((300, 1), np.float32) for i in range(count)}
        inputs, outputs = (Input("x", "float32", (1, 300)),), tuple(x.output for x in nodes)
        graph = Graph(inputs, tuple(nodes), outputs, weights)
        assert (
            len(pieces(Case(graph, Options(), ()), [graph.bounds], None, tt.Arithmetic())) == count
        )

    assert lines_run(work, 800) < GROWTH * lines_run(work, 100)


def test_the_sweep_finds_every_overlap_and_no_other():
    rng = random.Random(0)
    first, second = (
        [(*sorted(rng.choices(range(200), k=2)), i) for i in range(60)] for _ in range(2)
    )
    pairs = itertools.product(first, second)
    expected = [(a[2], b[2]) for a, b in pairs if max(a[0], b[0]) < min(a[1], b[1])]
    assert sorted(overlaps(first, second)) == expected

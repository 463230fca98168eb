"""The generator, the judge and the saved cases, in this process."""

import functools
import json
import random
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from graphs import chain, whole

from benchmarks import faults
from texeltwin.backends.reference import ReferenceBackend
from texeltwin.backends.registry import Target, open_backend
from texeltwin.formats.case import Case, dumps, load_case
from texeltwin.fuzz.generate.cases import ALL_OPS
from texeltwin.fuzz.generate.seeded import ENTROPY_BYTES, CaseDrawer, Recipe
from texeltwin.fuzz.judge import judge
from texeltwin.fuzz.verdicts.tally import Tally
from texeltwin.reference import Error, Options, UnsupportedError
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.interpreter import estimate
from texeltwin.reference.op import Meta
from texeltwin.reference.ops import OPS
from texeltwin.reference.prepack import CONV_METHODS

SAVED = sorted(Path(__file__).parents[1].glob("cases/*.case"))


@functools.cache
def drawn(count, ops=ALL_OPS):
    drawer, rng = CaseDrawer(ops), random.Random(0)
    return [drawer.draw(Recipe(rng.randbytes(ENTROPY_BYTES), None)) for _ in range(count)]


def clean(cases, backend):
    tally = Tally()
    for case in cases:
        verdict = judge(case, backend)
        assert not verdict.finding, f"{verdict.finding}\n{case.graph}"
        tally += verdict.tally
    return tally


def test_the_generator_reaches_what_it_should():
    graphs = [case.graph for case in drawn(1500)]
    tensors = [x for graph in graphs for x in graph.bounds.values() if isinstance(x, Meta)]
    assert {len(graph.nodes) for graph in graphs} == set(range(1, 13))
    assert {node.op for graph in graphs for node in graph.nodes} >= OPS.keys()
    assert {len(x.shape) for x in tensors} == set(range(9))
    assert {size for x in tensors for size in x.shape} >= {*range(10), 31, 32, 33, 127, 130, 257}
    assert sum(len(graph.outputs) > 1 for graph in graphs) > 300
    assert sum(bool(graph.states) for graph in graphs) > 20
    readers = [
        Counter(name for node in graph.nodes for name in set(node.needs)) for graph in graphs
    ]
    assert sum(max(counts.values(), default=0) > 1 for counts in readers) > 300


def test_vulkan_is_clean_and_silent_under_validation(vulkan):
    tally = clean(drawn(1500)[:250], vulkan)
    assert set(CONV_METHODS) <= tally.coverage.prepacks.keys()
    assert tally.coverage.resizes.keys() == {"shrink", "regrow"}
    assert tally.invalid_runs
    assert Tally.from_plain(tally.plain()) == tally
    assert tally.unjudged < tally.elements / 50


@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_carried_bounds_raise_no_false_alarm(backend):
    assert clean(drawn(1500)[:600], open_backend(Target(backend))).graphs > 550


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
@pytest.mark.parametrize("backend", ["vulkan", "torch"])
def test_saved_cases(path, backend, vulkan):
    assert (
        clean(
            [load_case(path)], vulkan if backend == "vulkan" else open_backend(Target(backend))
        ).graphs
        == 1
    )


class Tampering(ReferenceBackend):
    """A black box whose outputs go through a function."""

    def __init__(self, change):
        self.change = change

    def compile(self, graph, options):
        program = super().compile(graph, options)
        run = program.run
        program.run = lambda arguments: [self.change(x) for x in run(arguments)]
        return program


def refuse(_):
    raise UnsupportedError("not today")


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda x: x * np.float32(1.00002), "wrong value"),
        (lambda x: np.where(x == x.max(), np.nan, x), "wrong value"),
        (lambda x: x[None], "wrong shape"),
        (lambda x: x.astype("float16"), "wrong shape"),
        (lambda x: x.missing, "raised"),
    ],
)
def test_a_black_box_is_held_to_its_bounds(change, kind):
    x = whole(3, 5) / 4
    case = Case(
        chain({"x": x}, ("exp", ["x"], {}), ("sum", ["y0"], {"dims": (1,), "keepdim": False})),
        Options(),
        ([x],),
    )
    assert judge(case, Tampering(change)).finding.kind == kind
    declined = judge(case, Tampering(refuse))
    assert (declined.finding, declined.tally.graphs, declined.tally.unsupported) == (None, 0, 1)


def bound_of(op, *arrays, **attrs):
    graph = chain(
        dict(zip("ab", arrays)), (op, [*"ab"[: len(arrays)], *[None] * (op == "matmul")], attrs)
    )
    return estimate(graph.nodes[0], graph.bounds, dict(zip("ab", map(Estimate.exact, arrays))))


def test_whole_numbers_are_judged_to_a_fraction_of_one():
    assert not bound_of("sum", whole(4, 9999), dims=(1,), keepdim=False).error.any()
    for depth in (3, 30000):  # A matrix unit may be a little off even on these.
        error = bound_of("matmul", whole(4, depth) + 4, whole(depth, 5) + 4, alpha=1).error
        assert 0 < error.min() <= error.max() < 0.4
    assert not bound_of("floor_divide", np.float32([-616]), np.float32([28])).error.any()
    big = bound_of("neg", np.array([2**60 + 1]))
    assert not big.accepts(np.array([-(2**60)])).any()


def test_a_sum_is_bounded_by_its_terms_and_not_by_its_result():
    x = np.float32([[1e6 + 0.5, -1e6, 0.3]])
    assert 0.1 < bound_of("sum", x, dims=(1,), keepdim=False).error[0] < 1


def test_a_finite_result_demands_a_finite_output():
    assert not bound_of("tanh", np.float32([100, 1e38])).accepts(np.float32([np.nan, np.inf])).any()
    assert bound_of("exp", np.float16([20])).accepts(np.float16([np.inf, 65504])).tolist() == [
        True,
        False,
    ]


def test_a_case_survives_its_file():
    for case in drawn(1500)[:200]:
        data = dumps(case)
        again = load_case(data)
        assert str(again.graph) == str(case.graph)
        assert again.options == case.options
        assert dumps(again) == data


def test_a_damaged_case_gives_a_clear_error():
    data, rng, refused = dumps(drawn(1500)[3]), random.Random(0), 0
    for _ in range(400):
        at = rng.randrange(len(data))
        try:
            load_case(
                data[:at] if rng.random() < 0.2 else data[:at] + rng.randbytes(1) + data[at + 1 :]
            )
        except Error:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"texeltwin_case": 3}, "upgrade"),
        ({"nodes": [{}]}, "damaged"),
        ({"steps": [[]]}, "expected 1 inputs"),
    ],
)
def test_a_case_that_makes_no_sense(tmp_path, change, message):
    path, x = tmp_path / "edited.case", whole(2)
    path.write_bytes(dumps(Case(chain({"x": x}, ("neg", ["x"], {})), Options(), ([x],))))
    with zipfile.ZipFile(path, "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("case.json", json.dumps(json.loads(archive.read("case.json")) | change))
    with pytest.raises(Error, match=message):
        load_case(path)


def test_the_planted_faults_still_fit_the_code():
    assert all(map(faults.planted, faults.FAULTS))

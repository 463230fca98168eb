"""Other people's backends: how they are named, what they are given, and how faults are blamed."""

import itertools
import os
import random
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable

import texeltwin as tt
from texeltwin.backends.reference import ReferenceBackend
from texeltwin.backends.registry import Target, open_backend
from texeltwin.formats.case import load_case
from texeltwin.fuzz import campaign
from texeltwin.fuzz.campaign.results import Results
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.generate.cases import draw_case
from texeltwin.fuzz.generate.seeded import CaseDrawer
from texeltwin.fuzz.settings import Settings
from texeltwin.reference import Graph, Input, Layout, Node

EXAMPLES = Path(__file__).parents[2] / "examples"
X = np.array([1, np.nan], np.float32)


def chain(*ops):
    nodes = tuple(Node(op, (f"t{i}",), f"t{i + 1}") for i, op in enumerate(ops))
    return Graph((Input("t0", "float32", (2,)),), nodes, (nodes[-1].output,))


class Declines(ReferenceBackend):
    def compile(self, graph, options):
        raise tt.UnsupportedError("not today")


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return __import__("tiny_runtime")


def fuzzed(backend, out, **options):
    """Shrinking has time to finish, so that its result does not depend on the machine's load."""
    results = Results(Settings(0, backend=backend, shrink_seconds=60, out=out, **options))
    campaign.run(results)
    return results


def test_a_campaign_blames_the_guilty_node_and_not_the_output(tiny, tmp_path):
    results = fuzzed("tiny_runtime:Faulty", tmp_path, examples=300)
    assert (results.tally.graphs, results.tally.unsupported) == (300, 0)
    assert list(results.findings) == ["wrong value relu with NaN"]
    case = load_case(results.findings["wrong value relu with NaN"].path)
    assert [node.op for node in case.graph.nodes] == ["relu"]
    assert np.size(case.steps[0][0]) == 1


class ThreeFaults(ReferenceBackend):
    """Two are in one op, and the third is in several."""

    support = tt.Support(["abs", "neg", "flip"], ["float32"], state=False, empty=False)

    def compile(self, graph, options):
        if any(x.op != "flip" and not graph.bounds[x.output].shape for x in graph.nodes):
            raise RuntimeError(f"{graph.outputs[0]} has no dims")
        program = super().compile(graph, options)
        if graph.nodes[-1].op == "flip" and graph.outputs == (graph.nodes[-1].output,):
            run = program.run
            program.run = lambda given: [np.nan_to_num(x) for x in run(given)]
        return program


def test_faults_of_one_op_are_told_apart_and_one_fault_of_many_ops_is_not(tmp_path):
    results = fuzzed(f"{__name__}:ThreeFaults", tmp_path, examples=600)
    raised, *wrong = sorted(results.findings)
    assert "has no dims" in raised
    assert wrong == ["wrong value flip with NaN", "wrong value flip with infinity"]


class Fragile(ReferenceBackend):
    support = tt.Support(forks=True)

    def __init__(self):
        with open(os.environ["OPENED"], "a") as log:
            log.write("opened")

    def compile(self, graph, options):
        if graph.nodes[0].op == "exp":
            os.abort()
        if graph.nodes[0].op == "log":
            signal.pause()
        return super().compile(graph, options)


def test_a_forked_copy_takes_over_after_a_crash(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENED", str(log := tmp_path / "log"))
    monkeypatch.setattr("texeltwin.fuzz.child_process._CALLS_PER_FORK", 2)
    crash, hang, fine = (tt.Case(chain(x), tt.Options(), ([X],)) for x in ("exp", "log", "neg"))
    others = {*psutil.Process().children(recursive=True)}  # Other tests' helpers may live on.
    with ChildProcess(Target(f"{__name__}:Fragile"), timeout=2) as worker:
        for _ in range(2):
            assert worker.judge(crash).finding.message.count("Fatal Python error") == 1
            assert [worker.judge(fine).tally.elements for _ in range(3)] == [2] * 3
        assert log.read_text() == "opened"
        family = {*psutil.Process().children(recursive=True)} - others
        assert worker.judge(hang).finding.kind == "hung"
        assert worker.judge(fine).tally.elements == 2
    psutil.wait_procs(family, 5)
    assert not [x for x in family if x.is_running() and x.status() != psutil.STATUS_ZOMBIE]


def only_vectors(graph):
    return all(len(x.shape) == 1 for x in graph.bounds.values())


def test_only_what_a_backend_accepts_is_drawn():
    support = tt.Support(["neg"], accepts=only_vectors)
    drawer, rng = CaseDrawer(["neg"], partial(draw_case, support=support)), random.Random(0)
    cases = [x[1] for x in (drawer.fresh(rng) for _ in range(20)) if x]
    assert len(cases) > 10
    assert all(only_vectors(case.graph) for case in cases)


def test_the_assertion_names_the_guilty_node(tiny):
    graph = chain("relu", "relu", "relu")
    assert tt.assert_agrees(graph, X, backend=tiny.Tiny()).nodes == 3
    with pytest.raises(
        tt.Mismatch, match=r"relu t1 with NaN(.|\n)*t0 of shape \(2,\) = \[ 1., nan\]"
    ):
        tt.assert_agrees(graph, X, backend="tiny_runtime:Faulty")
    with pytest.raises(tt.Error, match="dim 0 must be 2"):
        tt.assert_agrees(graph, X[:1], backend=tiny.Tiny())


def test_what_is_not_supported_is_never_a_pass(tiny, tmp_path):
    with pytest.raises(tt.UnsupportedError, match="a tiny runtime does not support exp"):
        tt.assert_agrees(chain("exp"), X, backend=tiny.Tiny())

    @given(st.just(chain("exp")))
    def declined(graph):
        tt.assert_agrees(graph, X, backend=Declines())

    with pytest.raises(Unsatisfiable):
        declined()
    tally = fuzzed(f"{__name__}:Declines", tmp_path, examples=5).tally
    assert (tally.graphs, tally.unsupported) == (0, 5)


def test_a_black_box_gets_short_graphs_of_all_that_it_supports_and_nothing_else():
    ops = ("add", "cast", "convolution", "eq", "reshape")
    flags = dict.fromkeys(("resize", "state", "symbols", "empty"), False)
    support = tt.Support(ops, ["float16", "int32"], max_nodes=3, **flags)
    drawer, rng = CaseDrawer(ops, partial(draw_case, support=support)), random.Random(0)
    cases = [drawer.fresh(rng)[1] for _ in range(150)]
    tensors = [x for case in cases for x in case.graph.bounds.values()]
    assert {node.op for case in cases for node in case.graph.nodes} == set(ops) - {"eq"}
    assert {x.dtype for x in tensors} == {"float16", "int32"}
    assert {len(case.graph.nodes) for case in cases} == {1, 2, 3}
    assert all(all(x.shape) for x in tensors)
    assert not any(len(x.steps) > 1 or x.graph.states or x.graph.placements for x in cases)


def test_an_entry_point_names_a_backend(tiny, tmp_path, monkeypatch):
    (info := tmp_path / "tiny-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: tiny\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[texeltwin.backends]\ntiny = tiny_runtime:Tiny\n")
    monkeypatch.syspath_prepend(tmp_path)
    with tt.compile(chain("relu"), "tiny") as model:
        assert (model.device, model(-X)[0][0]) == ("a tiny runtime", 0)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("metal", "unknown backend.*executorch-xnnpack.*module:object"),
        ("no_such_module:Backend", "cannot open.*No module named"),
        ("math:missing", "cannot open.*no attribute"),
        ("math:pi", "not a backend: it has no description, compile, close"),
    ],
)
def test_a_bad_backend_name(name, message):
    with pytest.raises(tt.Error, match=message):
        open_backend(Target(name))


def test_bad_support(tiny):
    with pytest.raises(tt.Error, match="unknown ops: conv"):
        tt.Support(["conv"])
    with pytest.raises(tt.Error, match="supports none of these ops"):
        tt.strategies.cases(tiny.Tiny(), ["exp"])


@settings(max_examples=30)
@given(tt.strategies.layouts(), st.data())
def test_resizes_stay_in_the_allocation(layout, data):
    for resized in data.draw(tt.strategies.resizes(layout)):
        assert resized.capacity == layout.extents
        assert resized.fits(layout.extents)


def test_the_strategies_reach_awkward_cases_and_shrink():
    assert find(tt.strategies.shapes(ranks=[1]), lambda shape: shape[0] > 4) == (5,)
    graph = find(tt.strategies.graphs(ops=["exp", "neg"]), lambda x: x.nodes[-1].op == "exp")
    assert len(graph.nodes) == 1

    def regrows(layouts):
        return any(a.numel < b.numel for a, b in itertools.pairwise(layouts))

    assert len(find(tt.strategies.resizes(Layout((4, 5))), regrows)) == 2


def run_pytest(*arguments):
    command = [sys.executable, "-m", "pytest", "-p", "texeltwin.fuzz.plugin", "-q", *arguments]
    environment = {k: x for k, x in os.environ.items() if not k.startswith("PYTEST_")}
    return subprocess.run(command, cwd=EXAMPLES, env=environment, capture_output=True, text=True)


def test_the_examples_pass_under_xdist():
    result = run_pytest("-n2", ".")
    assert "6 passed in" in result.stdout, result.stdout


def test_a_missing_device_fails_and_does_not_skip():
    result = run_pytest("test_shader.py", "--texeltwin-device", "no such card")
    assert "2 errors" in result.stdout
    assert "no device matches 'no such card'" in result.stdout


def test_the_plugin_imports_nothing_heavy():
    heavy = "{'numpy', 'hypothesis', 'torch', 'vulkan'}"
    script = f"import sys, texeltwin.fuzz.plugin; sys.exit(bool({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


LOCAL = """
import texeltwin as tt
from texeltwin.backends.reference import ReferenceBackend

def anything(graph):
    return True

class Local(ReferenceBackend):
    support = tt.Support(accepts=anything)
"""


def test_a_backend_in_the_current_folder_leaves_the_import_path_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [x for x in sys.path if x not in ("", ".")])
    before = list(sys.path)
    for name in ("in_child", "in_process"):
        Path(f"{name}.py").write_text(LOCAL)
    assert tt.check(chain("neg"), X, backend="in_child:Local").ok
    assert tt.assert_agrees(chain("neg"), X, backend="in_process:Local").graphs
    assert sys.path == before

"""What the judge asks of a backend besides right values, and what it does not blame on one."""

import os
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from commands import overlay, run_here
from graphs import chain, whole

import texeltwin as tt
from texeltwin.accelerated.runtime.backend import VulkanBackend
from texeltwin.backends.reference import ReferenceBackend
from texeltwin.backends.registry import Target
from texeltwin.formats.case import Case, dumps
from texeltwin.fuzz import campaign
from texeltwin.fuzz.campaign.results import Results
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.judge import judge, under_test
from texeltwin.fuzz.judge.barriers import faulty_commands
from texeltwin.fuzz.settings import Settings
from texeltwin.reference import Graph, Input, Layout, Node, Placement, State
from texeltwin.reference.errors import OracleError
from texeltwin.reference.ops import OPS
from texeltwin.reference.protocol import Command

X = whole(2, 3) + 5
PLUS = chain({"x": X}, ("add", ["x", "w"], {}), constants={"w": X.copy()})
COPY = chain({"x": X}, ("clone", ["x"], {}))


def case_of(graph, **options):
    return Case(graph, tt.Options(**options), ([X],))


class Wrapping(ReferenceBackend):
    """`change` is given the true `run`, the arguments and the backend's own graph."""

    def __init__(self, change):
        self.change = change

    def compile(self, graph, options):
        program = super().compile(graph, options)
        run = program.run
        program.run = lambda arguments: self.change(run, arguments, graph)
        return program


def zeroed(array, outputs):
    array[...] = 0
    return outputs


KEPT = np.zeros_like(X)


@pytest.mark.parametrize(
    ("graph", "change", "message"),
    [
        (PLUS, lambda run, x, g: zeroed(g.constants["w"], None) or run(x), "outside the bounds"),
        (PLUS, lambda run, x, g: zeroed(x[0], run(x)), "overwrote the caller's input x"),
        (COPY, lambda run, x, g: [x[0][:]], "is a view of the caller's array x"),
        (COPY, lambda run, x, g: [np.add(x[0], 0, out=KEPT)], "reused the memory of output 0"),
        (COPY, lambda run, x, g: [x[0].tolist()], "not a NumPy array"),
        (COPY, lambda run, x, g: [x[0].astype(complex)], "has dtype complex128"),
    ],
)
def test_arrays_stay_the_callers(graph, change, message):
    assert message in judge(case_of(graph), Wrapping(change)).finding.message
    assert np.array_equal(PLUS.constants["w"], whole(2, 3) + 5)
    assert np.array_equal(X, whole(2, 3) + 5)


def test_weights_that_are_changed_in_place_are_a_finding_though_the_result_is_right():
    class Folding(ReferenceBackend):
        def compile(self, graph, options):
            own = replace(graph, constants={"w": graph.constants["w"].copy()})
            graph.constants["w"][...] *= 2
            return super().compile(own, options)

    assert "overwrote the graph's array w" in judge(case_of(PLUS), Folding()).finding.message


def test_a_state_that_is_a_view_of_an_input_shows_in_the_next_run():
    class Keeping(ReferenceBackend):
        def compile(self, graph, options):
            program, kept = super().compile(graph, options), [np.zeros_like(X)]
            program.run = lambda given: [kept.append(given[0]) or kept[-2].copy()]
            return program

    graph = chain({"x": X}, ("clone", ["s"], {}), states=(State("s", np.zeros_like(X), "x"),))
    assert not judge(case_of(graph), ReferenceBackend()).finding
    assert judge(case_of(graph), Keeping()).finding.step == 1


def test_a_failure_of_the_reference_is_not_blamed_on_the_backend(monkeypatch):
    monkeypatch.setitem(OPS, "add", replace(OPS["add"], bound=lambda *_: 1 / 0))
    with pytest.raises(OracleError, match=r"(?s)reference failed.*ZeroDivisionError"):
        judge(case_of(PLUS), ReferenceBackend())


def test_a_case_with_no_runs_is_not_a_pass(tmp_path):
    for steps in ((), (None,)):
        (path := tmp_path / "a.case").write_bytes(dumps(Case(PLUS, tt.Options(), steps)))
        assert run_here("replay", path, "--backend=reference") == 2
        assert len(tt.load(path).nodes) == 1


class NoExp(ReferenceBackend):
    support = tt.Support(["neg", "exp"])
    error = tt.UnsupportedError

    def compile(self, graph, options):
        if any(node.op == "exp" for node in graph.nodes):
            raise self.error(f"no exp for {graph.nodes[0].output}")
        return super().compile(graph, options)


class Limited(NoExp):
    error = tt.LimitError


@pytest.mark.parametrize(("name", "status"), [("NoExp", 1), ("Limited", 0)])
def test_declining_what_is_claimed_is_a_finding(name, status, tmp_path, capsys):
    backend = f"--backend={__name__}:{name}"
    assert run_here("fuzz", backend, "--seed=1", "--examples=30", "--out", tmp_path) == status
    printed = capsys.readouterr().out
    assert " of them: no exp for _\n" in printed
    assert printed.count("cause: declined: no exp for exp") == status
    if status:
        assert run_here("replay", tmp_path, backend) == 1
        with pytest.raises(tt.Mismatch, match="declined: exp"):
            tt.assert_agrees(chain({"x": X}, ("exp", ["x"], {})), X, backend=NoExp())


class Driverless(ReferenceBackend):
    def compile(self, graph, options):
        raise OSError("libvulkan.so.1: cannot open shared object file")


class Aborting(ReferenceBackend):
    def compile(self, graph, options):
        os.abort()


@pytest.mark.parametrize(("name", "said"), [("Driverless", "libvulkan"), ("Aborting", "crashed")])
def test_a_backend_that_cannot_start_gives_one_error(name, said, tmp_path, capsys):
    assert run_here("fuzz", f"--backend={__name__}:{name}", "--out", tmp_path) == 3
    assert said in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
    (path := tmp_path / "a.case").write_bytes(dumps(case_of(PLUS)))
    for command in ("replay", "check"):
        assert run_here(command, path, f"--backend={__name__}:{name}") == 3


class Slow(Wrapping):
    """It compiles slowly, and `neg` never returns from its second run."""

    def __init__(self):
        super().__init__(self._run)

    def compile(self, graph, options):
        time.sleep(1.5)
        self.runs = 0
        return super().compile(graph, options)

    def _run(self, run, arguments, graph):
        self.runs += 1
        time.sleep(1000 * (self.runs > 1 and graph.nodes[0].op == "neg"))
        return run(arguments)


def test_slow_compiling_is_not_a_hang():
    with ChildProcess(Target(f"{__name__}:Slow"), timeout=1) as worker:
        assert not worker.judge(case_of(PLUS)).finding
        assert worker.judge(case_of(chain({"x": X}, ("neg", ["x"], {})))).finding.kind == "hung"


class Sluggish(Wrapping):
    """Its first run takes over ten timeouts, and its process takes any input for a vast one."""

    def __init__(self):
        under_test._VAST, seconds = 1, iter([5.5])
        super().__init__(lambda run, x, _: time.sleep(next(seconds, 0)) or run(x))


def test_a_long_run_on_a_vast_input_is_not_a_hang():
    with ChildProcess(Target(f"{__name__}:Sluggish"), timeout=0.5) as worker:
        assert not worker.judge(case_of(PLUS)).finding


class Wrong(Wrapping):
    support = tt.Support(["neg", "abs"], ["float32"], state=False, empty=False, max_nodes=1)

    def __init__(self):
        super().__init__(lambda run, x, _: [y + 1 for y in run(x)])


class Witnessed(Wrong):
    witness = "reference"

    def bug_report(self, graph, runs, name):
        if graph.nodes[-1].op == "abs":
            os.abort()
        return {f"../{name}.txt": str(graph).encode(), "show.py": b""}


class Excused(Wrong):
    """Its witness is as wrong as it is, and `abs` crashes."""

    witness = f"{__name__}:Wrong"

    def compile(self, graph, options):
        if graph.nodes[-1].op == "abs":
            os.abort()
        return super().compile(graph, options)


SHORT = ["--seed=1", "--examples=6", "--sizes=small", "--shrink-seconds=0"]


def test_a_witness_excuses_a_wrong_result_that_it_shares_but_never_a_crash(tmp_path, capsys):
    assert run_here("fuzz", *SHORT, f"--backend={__name__}:Excused", "--out", tmp_path) == 1
    assert {x.name.rpartition("-")[0] for x in tmp_path.iterdir()} == {"crashed-abs"}
    assert "its witness misses the bounds too" in capsys.readouterr().out


def test_a_backends_bug_report_is_saved_beside_the_case_and_merged(tmp_path, capsys):
    shard, merged = tmp_path / "shard", tmp_path / "merged"
    options = [f"--backend={__name__}:Witnessed", "--shard=1/1", "--out", shard]
    assert run_here("fuzz", *SHORT, *options) == 1
    assert run_here("merge", shard, "--out", merged) == 1
    printed = capsys.readouterr().out
    for folder in (shard, merged):
        (report,) = folder.glob("*.txt")
        assert "neg(" in report.read_text()
        assert report.with_suffix(".case").exists()
        assert f"bug report: python {folder}/show.py {report}" in printed
    assert printed.count("no bug report") == 2


class Ignoring:
    """The Vulkan twin, told of no layouts."""

    description, support = "ignoring", tt.Support(layouts=True)

    def __init__(self, backend=None):
        self.backend = backend or VulkanBackend()

    def compile(self, graph, options):
        options = replace(options, storage=None, packed_dim=None)
        return self.backend.compile(replace(graph, placements={}), options)

    def close(self):
        pass


@pytest.mark.parametrize("forced", [{"storage": "texture_3d"}, {"packed_dim": 1}])
def test_a_forced_layout_must_be_used(vulkan, forced):
    case = case_of(PLUS, specialized=(), **forced)
    assert not judge(case, vulkan).finding
    assert judge(case, Ignoring(vulkan)).finding.kind == "placement ignored"


def test_a_campaign_finds_ignored_layouts_once(tmp_path):
    settings = Settings(
        0, None, 20, ("neg", "abs"), backend=f"{__name__}:Ignoring", shrink_seconds=0
    )
    campaign.run(results := Results(replace(settings, out=tmp_path)))
    assert list(results.findings) == ["placement ignored"]


def test_a_black_box_has_to_show_that_it_used_a_forced_layout():
    class Showing(ReferenceBackend):
        def compile(self, graph, options):
            program = super().compile(graph, options)
            program.layouts = {"y0": Layout((2, 3), 0, "buffer")}
            return program

    assert judge(case_of(PLUS, storage="buffer"), Showing()).shows_layouts
    assert judge(case_of(PLUS, storage="texture_3d"), Showing()).finding.value == "y0"
    report = tt.check(PLUS, X, backend="reference", storage="texture_3d")
    assert not report.ok
    assert "does not show that it used the storage" in str(report)


def test_a_dot_product_that_would_lose_the_device_in_one_loop_is_split(vulkan):
    inputs = Input("a", "float16", (1, 1, 2**24)), Input("b", "float16", (2**24, 1))
    nodes = (Node("matmul", ("a", "b", None), "y", {"alpha": 1}),)
    graph = Graph(inputs, nodes, ("y",), placements={"y": Placement("texture_2d", 2)})
    x = np.zeros(2**24, np.float16)
    x[:: 2**14], x[-1] = 1, 3
    with closing(vulkan.compile(graph, tt.Options(specialized=()))) as program:
        assert program.run([x[None, None], x[:, None]])[0] == 2**10 + 9


def test_poison_does_not_steer_the_choice_of_kernels(vulkan):
    x = whole(256, 512)
    graph = chain({"x": x}, ("matmul", ["x", "w", None], {"alpha": 1}), constants={"w": x.T})

    def kernels(poison):
        with closing(vulkan.compile(graph, tt.Options(poison=poison))) as program:
            stages = program._scheduler.schedule(graph.bounds).stages
            return [(x.shader, x.defines, x.workgroups) for s in stages for x in s.dispatches]

    assert kernels(poison=True) == kernels(poison=False)


@pytest.mark.parametrize(
    ("file", "old", "new", "kind"),
    [
        ("rows.glsl", "stride()];\n  barrier();", "stride()];", "race"),
        ("passes.glsl", "= first;", "= int[](0, 0)[count];", "overrun"),
        ("softmax.glsl", "total = vec4(0),", "total,", "wrong value"),
    ],
)
def test_a_kernel_that_is_right_by_luck_is_a_finding(tmp_path, vulkan, file, old, new, kind):
    x = whole(3, 40) / 4
    graph = chain({"x": x}, ("softmax", ["x"], {"dim": 1}))
    variants = ({"y0": sharers} for sharers in range(4))
    cases = [
        Case(graph, tt.Options(variants=v, specialized=(), poison=True), ([x],)) for v in variants
    ]
    assert not any(judge(case, vulkan).finding for case in cases)
    with closing(VulkanBackend(shaders=overlay(tmp_path, file, old, new))) as backend:
        findings = [judge(case, backend).finding for case in cases]
    assert kind in {x.kind for x in findings if x}


@pytest.mark.parametrize(
    ("reads", "writes", "is_fault"),
    [
        ((0, 12, 20), (1, 0, 8), True),
        ((1, 0, 8), (0, 4, 5), True),
        ((1, 0, 8), (0, 15, 16), True),
        ((0, 0, 8), (0, 16, 24), False),
        ((1, 8, 16), (1, 0, 16), False),
    ],
)
def test_commands_that_meet_in_memory_need_a_barrier(reads, writes, is_fault):
    first = Command("a", ((0, 0, 8),), ((0, 8, 16),), 1)
    second = Command("b", (reads,), (writes,), 1)
    assert bool(faulty_commands([first, second], {})) == is_fault
    assert not faulty_commands([first, None, second], {})

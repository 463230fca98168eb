"""`tt.check` and `texeltwin check`."""

import json
import subprocess
import sys
from importlib import resources

import numpy as np
import pytest
from model_files import CORPUS, DATA

import texeltwin as tt
from texeltwin.backends.registry import Target
from texeltwin.formats.case import load_case
from texeltwin.fuzz import child_process
from texeltwin.fuzz.checks.model.check import check_runs
from texeltwin.fuzz.checks.model.inputs import runs
from texeltwin.reference import DataError, Graph, Input, Node, Options

CNN = CORPUS / "vulkan-dynamic_conv"


def command(folder, *arguments):
    words = [sys.executable, "-m", "texeltwin", *map(str, arguments)]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done


@pytest.fixture
def faulty(tmp_path):
    """Shaders in which a depthwise convolution leaves out its last row of taps."""
    source = resources.files("texeltwin.shaders").joinpath("conv_depthwise.comp").read_text()
    assert "row < kernel.y;" in source
    (tmp_path / "shaders").mkdir()
    planted = source.replace("row < kernel.y;", "row < kernel.y - 1;")
    (tmp_path / "shaders/conv_depthwise.comp").write_text(planted)
    return tmp_path / "shaders"


def test_a_sound_model_passes_on_the_users_inputs_and_at_other_shapes(tmp_path):
    arguments = ["--inputs", CNN / "io.npz", "--json", "a.json"]
    done = command(tmp_path, "check", CNN / "model.pte", *arguments)
    result = json.loads((tmp_path / "a.json").read_text())
    assert (done.returncode, result["ok"], result["findings"]) == (0, True, [])
    assert result["devices"][0] in done.stdout
    assert result["runs"][0] == [[1, 3, 12, 14]]
    assert [[1, 3, 1, 1]] in result["runs"]
    assert [x["ops"] for x in result["nodes"]] == [["convolution", "relu"], *[["convolution"]] * 2]
    assert all(
        0 < x["share"] <= 1 and x["layout"] == "texture_3d channels" for x in result["nodes"]
    )
    assert not (tmp_path / "findings").exists()


def test_a_planted_fault_is_named_cut_out_and_replayed(tmp_path, faulty):
    done = command(tmp_path, "check", CNN / "model.pt2", "--shaders", faulty, "--out", "out")
    assert done.returncode == 1
    assert "wrong value: convolution s.2 in conv_depthwise.comp" in done.stdout
    assert [line.split()[1] for line in done.stdout.splitlines() if "WRONG" in line] == ["s.2"]
    (path,) = (tmp_path / "out").glob("*.case")
    assert [node.origin for node in load_case(path).graph.nodes] == ["s.2"]
    assert command(tmp_path, "replay", path, "--shaders", faulty).returncode == 1
    assert command(tmp_path, "replay", path).returncode == 0


def squares(*tail):
    nodes = (Node("mul", ("x", "x"), "big", {}, "square"), *tail)
    return Graph((Input("x", "float32", (4,)),), nodes, (nodes[-1].output,))


def test_an_output_that_overflows_in_fp16_is_traced_to_its_cause():
    graph, x = squares(Node("sqrt", ("big",), "y", {}, "root")), np.array([1.0, 2, 300, 400])
    report = tt.check(graph, x, precision="fp16")
    assert [(x.kind, x.origin) for x in report.findings] == [("overflow", "square")]
    assert not report.ok
    assert (report.drift["big"].overflows, report.drift["big"].peak) == (2, 160000)
    assert all(row.ok for row in report.rows.values())


def test_an_overflow_that_no_output_keeps_is_shown_but_passes():
    graph = squares(Node("tanh", ("big",), "y"))
    report = tt.check(graph, np.array([300.0] * 4), precision="fp16", backend="reference")
    assert report.ok
    assert (report.drift["big"].overflows, report.drift["y"].error) == (4, 0)


def test_the_command_exits_1_on_overflow(tmp_path):
    np.save(tmp_path / "x.npy", np.full((1, 3, 4, 4), 1e5))
    options = ["--inputs", "x.npy", "--precision", "fp16", "--backend", "reference"]
    done = command(tmp_path, "check", CNN / "model.pte", *options)
    assert done.returncode == 1
    assert "OVERFLOW  input0:float16" in done.stdout
    assert "overflow: cast input0:float16" in done.stdout


def test_a_backend_that_cannot_be_observed_is_checked_node_by_node():
    graph = tt.load(CORPUS / "vulkan-symint_kernel_calls/model.pte")
    report = tt.check(graph, backend="reference")
    tensors = [
        node.output for node in graph.nodes if not isinstance(graph.bounds[node.output], int)
    ]
    assert report.ok
    assert list(report.rows) == tensors


def test_a_crash_is_a_finding(monkeypatch):
    children, start = [], child_process.ProcessGroup
    monkeypatch.setattr(
        child_process,
        "ProcessGroup",
        lambda *a, **k: children.append(start(*a, **k)) or children[-1],
    )

    def crash(activity, share):
        # The whole model's run, and then the second node's.
        if (len(children), share) in ((1, 0), (2, 0.5)):
            children[-1].child.kill()

    graph = squares(Node("sqrt", ("big",), "y", {}, "root"))
    report = check_runs(graph, [], Target("reference"), Options(), progress=crash)
    assert [(x.kind, x.origin) for x in report.findings] == [("crashed", "root")]
    assert [node.op for node in report.case.graph.nodes] == ["sqrt"]


def test_a_row_is_wrong_if_a_large_integer_is_off_by_one(tmp_path):
    source = resources.files("texeltwin.shaders").joinpath("integer_math.glsl").read_text()
    assert "return -x;" in source
    (tmp_path / "integer_math.glsl").write_text(source.replace("return -x;", "return T(1) - x;"))
    graph = Graph((Input("x", "int64", (1,)),), (Node("neg", ("x",), "y"),), ("y",))
    report = tt.check(graph, np.array([2**60]), shaders=tmp_path)
    assert (report.ok, report.rows["y"].ok) == (False, False)


def test_invalid_inputs_are_not_a_pass():
    graph = tt.load(CORPUS / "vulkan-embedding/model.pte")
    with pytest.raises(DataError, match="the inputs are invalid"):
        tt.check(graph, *(np.full(x.shape, 999) for x in graph.inputs), backend="reference")


@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("corpus/vulkan-transformer_dynamic", 3),
        ("corpus/vulkan-dynamic_symint_view", 3),
        ("corpus/xnnpack-dynamic", 3),
        ("corpus/vulkan-symint_input", 1),
        ("corpus/vulkan-embedding", 1),
        ("exported/vulkan-prefix", 1),
        ("exported/portable-cache", 1),
    ],
)
def test_generated_runs_are_valid_and_shrink(name, least):
    graph = tt.load(DATA / name / "model.pte")
    steps, model = runs(graph, []), tt.compile(graph, "reference")
    assert [x.shape for x in steps[0]] == graph.largest_sizes
    assert len({tuple(x.shape for x in step) for step in steps}) >= least
    assert all(x.size for step in steps for x in model(*step))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([DATA / "exported/unsupported.pte"], 2, "aten::prod"),
        ([CNN / "io.npz"], 2, "not from torch.export.save"),
        ([CNN / "model.pte", "--inputs", CORPUS / "vulkan-add/io.npz"], 2, "cannot tell which"),
        ([CNN / "model.pte", "--weights", "none.ptd"], 2, "no such file"),
        ([CNN / "model.pte", "--html", CNN / "io.npz/a.html"], 2, "is not a folder"),
        ([CNN / "model.pte", "--device", "no such device"], 3, "no such device"),
    ],
)
def test_a_check_that_cannot_run_says_why(arguments, status, message, tmp_path):
    done = command(tmp_path, "check", *arguments)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr

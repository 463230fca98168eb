"""What `check` says of a model that fp16 harms."""

import json

import numpy as np
import pytest
from commands import run_here

import texeltwin as tt
from texeltwin.formats.case import Case, dumps
from texeltwin.reference import Graph, Input, Node, Options
from texeltwin.reference.graph import State

RAMP = np.linspace(1, 2, 8, dtype=np.float32)


def model(*lines, outputs=("y",), **more):
    """Each line is a node: its name, its op and its operands. The input is `x`."""
    nodes = tuple(Node(op, tuple(inputs), name, {}, name) for name, op, *inputs in lines)
    return Graph((Input("x", "float32", RAMP.shape),), nodes, outputs, **more)


def check(graph, x, **options):
    return tt.check(graph, x, precision="fp16", backend="reference", **options)


def blamed(report):
    return [(x.kind, x.origin or x.value) for x in report.findings]


NORMALIZE = [("square", "mul", "x", "x"), ("scale", "rsqrt", "square"), ("y", "mul", "x", "scale")]
CANCEL = [("shifted", "add", "x", 1024.0), ("back", "sub", "shifted", 1024.0), ("y", "neg", "back")]


@pytest.mark.parametrize(
    ("lines", "scale", "expected"),
    [
        (NORMALIZE, 1, []),
        (NORMALIZE, 300, [("lost accuracy", "square")]),  # Zeros, from an infinity.
        (NORMALIZE, 1e-5, [("overflow", "square")]),  # Infinities, from a zero.
        ([NORMALIZE[0], ("y", "div", "square", "square")], 1e-5, [("overflow", "square")]),  # NaN.
        ([NORMALIZE[0], ("y", "sqrt", "square")], 1e-5, [("lost accuracy", "square")]),
        (CANCEL, 1, [("lost accuracy", "back")]),  # Noise.
        ([("y", "neg", "x")], 1e-9, [("lost accuracy", "x:float16")]),
    ],
)
def test_a_ruined_output_fails_at_the_node_where_the_harm_begins(lines, scale, expected):
    report = check(model(*lines), RAMP * scale)
    assert blamed(report) == expected
    assert report.ok == (not expected)


def test_the_user_sets_the_tolerance():
    exact = RAMP.astype(np.float64)
    error = np.linalg.norm(exact.round() - exact) / np.linalg.norm(exact)
    assert check(model(*CANCEL), RAMP, fp16_tolerance=error * 1.01).ok
    report = check(model(*CANCEL), RAMP, fp16_tolerance=error * 0.99)
    assert f"output 0 is off by {error:.2%}" in report.findings[0].message


def test_no_tolerance_excuses_an_overflow():
    report = check(model(("y", "mul", "x", "x")), RAMP * 300, fp16_tolerance=np.inf)
    assert blamed(report) == [("overflow", "y")]


@pytest.mark.parametrize("tolerance", [-0.1, np.nan, "5%", None])
def test_a_tolerance_that_is_no_share_is_refused(tolerance):
    with pytest.raises(tt.Error, match="tolerance must be a share"):
        check(model(*CANCEL), RAMP, fp16_tolerance=tolerance)


def test_a_saturated_mask_neither_fails_nor_takes_the_blame():
    mask = {"mask": np.array([0, -1e9] * 4, np.float32)}
    masking = [("masked", "add", "x", "mask"), ("kept", "relu", "masked")]
    assert check(model(*masking, outputs=("kept",), constants=mask), RAMP).ok
    lines = [masking[0], *CANCEL[:2], ("both", "minimum", "masked", "back"), ("y", "relu", "both")]
    assert blamed(check(model(*lines, constants=mask), RAMP)) == [("lost accuracy", "back")]


def test_a_large_sound_output_does_not_hide_a_small_ruined_one():
    lines = [("large", "add", "x", 1e4), ("y", "mul", "x", "x")]
    report = check(model(*lines, outputs=("large", "y")), RAMP * 1e-5)
    assert [x.message.split(" is ")[0] for x in report.findings] == ["output 1"]


def test_an_output_that_is_a_constant_is_compared_too():
    constants = {"tiny": RAMP * np.float32(1e-9)}
    graph = model(("y", "add", "x", "tiny"), outputs=("tiny", "y"), constants=constants)
    report = check(graph, RAMP)
    assert (report.ok, report.output_drift[0].error) == (True, 0)  # Only `add` reads it in fp16.


def test_a_boolean_output_is_judged_by_how_many_elements_differ():
    report = check(model(("y", "gt", "x", 1.0)), 1 + (RAMP - 1) * 1e-4)
    assert (report.ok, report.output_drift[0].error) == (False, 7 / 8)


def test_an_infinity_that_fp16_turns_into_nan_is_a_loss():
    graph = model(("square", "mul", "x", "x"), ("y", "div", "square", 0.0))
    assert blamed(check(graph, RAMP * 1e-5)) == [("lost accuracy", "square")]


def test_harm_is_traced_through_the_state():
    state = State("last", np.zeros_like(RAMP), "square")
    report = check(model(("y", "sqrt", "last"), NORMALIZE[0], states=(state,)), RAMP * 1e-5)
    assert [(x.origin, x.step) for x in report.findings] == [("square", 1)]


def test_the_command_leads_with_the_verdict_and_every_report_has_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    chain = [(f"n{i + 1}", "neg", f"n{i}" if i else "x") for i in range(100)]
    graph = model(*chain, ("square", "mul", "n100", "n100"), ("y", "rsqrt", "square"))
    (tmp_path / "m.case").write_bytes(dumps(Case(graph, Options(), ([RAMP],))))
    np.save("x.npy", RAMP * 300)
    command = ["check", "m.case", "--inputs=x.npy", "--precision=fp16", "--backend=reference"]

    assert run_here(*command, "--json=r.json", "--html=r.html") == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == ["failed: 1 finding", "lost accuracy: mul square"]
    assert len(lines) < 45
    assert any(line.split()[:2] == ["OVERFLOW", "square"] for line in lines)
    result = json.loads((tmp_path / "r.json").read_text())
    assert (result["ok"], result["findings"][0]["origin"]) == (False, "square")
    assert (result["fp16_outputs"][0]["error"], result["fp16_tolerance"]) == (1, 0.05)
    page = (tmp_path / "r.html").read_text()
    assert "<title>1 finding" in page
    assert "output 0 is off by 100.00%" in page

    assert run_here(*command, "--fp16-tolerance=1", "--all-rows") == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "no findings"
    assert len(lines) > 2 * len(graph.nodes)

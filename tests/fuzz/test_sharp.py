"""A pass means right: on long sums, in deep black boxes, and where no bound can judge."""

import json

import numpy as np
import pytest
import torch
from commands import overlay
from graphs import chain, texeltwin, whole

import texeltwin as tt
from benchmarks import wrong
from texeltwin.backends.torch.module import EagerBackend
from texeltwin.formats.case import Case, dumps, load_case
from texeltwin.fuzz.judge import judge
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.interpreter import estimate

# The benchmark runs the rest, which take seconds each.
QUICK = [x for x in wrong.trials() if "2^2" not in x[0] and "dot product" not in x[0]]
HONEST = [x for x in QUICK if x[1] and not any(way in x[0] for way in ("pairwise", "split"))]
FAULTY = [x for x in QUICK if not x[1]]
FUSED_TF32 = wrong.unless_opened(wrong.TF32)
LATE_TF32 = wrong.in_layer("20", wrong.TF32)


@pytest.mark.parametrize("check", [x[2] for x in FAULTY], ids=[x[0] for x in FAULTY])
def test_a_wrong_backend_is_caught(check):
    with pytest.raises(tt.Mismatch) as caught:
        check()
    assert caught.value.finding.kind in ("wrong value", "aliasing")


@pytest.mark.parametrize("check", [x[2] for x in HONEST], ids=[x[0] for x in HONEST])
def test_an_honest_backend_passes(check):
    tally = check()
    assert tally.unjudged == 0 < tally.elements


def test_check_names_the_guilty_node_of_a_black_box():
    graph, inputs = wrong.model("MLP, 24 layers")
    report = tt.check(graph, *inputs, backend=f"{__name__}:LATE_TF32")
    assert [(x.op, x.origin) for x in report.findings] == [("matmul", "20")]
    assert [row.origin for row in report.rows.values() if not row.ok] == ["20"]


def test_check_names_the_run_of_nodes_that_a_fault_needs():
    graph, inputs = wrong.model("MLP, 24 layers")
    report = tt.check(graph, *inputs, backend=f"{__name__}:FUSED_TF32")
    assert len(report.case.graph.nodes) == len(report.findings[0].covers) == 4
    assert "It takes 4 nodes" in str(report)


def test_a_probe_that_fails_is_saved_with_its_data():
    graph, inputs = wrong.model("linear, K 32,768")
    verdict = judge(Case(graph, tt.Options(), ([x.numpy() for x in inputs],)), wrong.TF32)
    assert "on a probe" in verdict.finding.message
    again = judge(load_case(dumps(verdict.added_case)), wrong.TF32)
    assert (again.finding.kind, again.added_case) == ("wrong value", None)


def test_probes_reach_a_kernel_through_its_views_and_its_fused_activation(tmp_path):
    old = "i < vectors ? vector"
    shaders = overlay(tmp_path, "matmul_tiled.comp", old, f"k_step.depth != 9000 && {old}")
    module = torch.nn.Sequential(torch.nn.Linear(16384, 4), torch.nn.Sigmoid())
    graph = tt.from_torch(module, (x := torch.randn(1, 16384),))
    assert tt.check(graph, x).ok
    (finding,) = tt.check(graph, x, shaders=shaders).findings
    assert "on a probe" in finding.message
    assert "matmul_tiled.comp (sigmoid)" in finding.shader


def out_of_range():
    x = np.float32([1e30, -1e30, 3e20])
    return chain({"x": x}, ("cast", ["x"], {"dtype": "int32"})), x


@pytest.mark.parametrize("backend", ["vulkan", "reference"])
def test_a_node_that_cannot_be_judged_is_not_ok(backend):
    report = tt.check(*out_of_range(), backend=backend)
    assert (report.ok, report.findings, report.rows["y0"].mark) == (False, [], "UNJUDGED")
    assert str(report).startswith("not a pass: cast (y0) could not be judged\n")
    assert str(report).endswith("100.00% unjudged")
    with pytest.raises(tt.Error, match="could not judge y0"):
        tt.assert_agrees(*out_of_range(), backend=backend)


def test_a_check_that_could_not_judge_does_not_exit_0(tmp_path):
    graph, x = out_of_range()
    (tmp_path / "m.case").write_bytes(dumps(Case(graph, tt.Options(), ([x],))))
    np.save(tmp_path / "x.npy", x)
    options = ["--inputs=x.npy", "--backend=reference", "--json=r.json", "--html=r.html"]
    assert texeltwin("check", "m.case", *options, cwd=tmp_path).returncode == 2
    result = json.loads((tmp_path / "r.json").read_text())
    assert (result["ok"], result["nodes"][0]["ok"], result["unjudged"]) == (False, False, 3)
    assert "Not a pass" in (tmp_path / "r.html").read_text()


def test_a_result_that_only_a_weak_bound_excuses_is_not_a_pass():
    """The mean of the squares less the square of the mean is right on every probe."""

    def one_pass(x, add):
        mean = add(x) / np.float32(x.shape[-1])
        return mean, np.maximum(add(x * x) - mean * mean * np.float32(x.shape[-1]), 0)

    x = np.random.default_rng(0).normal(3000, 1, (8, 4096)).astype(np.float32)
    graph = chain({"x": x}, ("var", ["x"], {"dims": (1,), "keepdim": False, "correction": 0}))
    assert tt.assert_agrees(graph, x, backend=wrong.Arithmetic()).weak == 0
    with pytest.raises(tt.Error, match="could not judge"):
        tt.assert_agrees(graph, x, backend=wrong.Arithmetic(moments=one_pass))


def test_bound_used_leaves_out_flushed_subnormals_and_rounding_to_nearest():
    def used(op, x, change):
        graph = chain({"x": x}, (op, ["x"], {}))
        return tt.assert_agrees(graph, x, backend=wrong.spoiled(op, change)).bound_used[op]

    x = np.float32([-95, 0.7, 0.3])
    assert used("exp", x, lambda y: np.where(y < 2.0**-126, 0, y)) == 0
    assert 0.1 < used("exp", x, lambda y: np.nextafter(y, np.float32(9))) < 0.5


def test_a_running_mean_is_no_false_alarm():
    x = np.float32([-2, 3, -3, 0, 2])
    graph = chain({"x": x}, ("layer_norm", ["x", None, None], {"rank": 1, "eps": 1e-5}))
    assert tt.assert_agrees(graph, x, backend=EagerBackend()).weak == 0
    expected = estimate(graph.nodes[0], graph.bounds, {"x": Estimate.exact(x)})
    assert 3.9e-8 < expected.error[3] < 1e-5


def test_a_power_of_nearly_one_may_be_anything_only_where_its_logarithm_allows():
    a, b = np.float32([1.0000002, 1.0000002, 1.5, 1]), np.float32([-3e37, 3e37, -3e37, 3e37])
    graph = chain({"a": a, "b": b}, ("pow", ["a", "b"], {}))
    given = {"a": Estimate.exact(a), "b": Estimate.exact(b)}
    error = estimate(graph.nodes[0], graph.bounds, given).error
    assert (error == np.inf).tolist() == [True, True, False, False]


def test_a_sum_is_bounded_by_its_nonzero_terms():
    x = np.zeros((1, 100_000), np.float32)
    x[0, :3] = 0.1
    graph = chain(
        {"x": x}, ("matmul", ["x", "w", None], {"alpha": 1}), constants={"w": whole(100_000, 1) + 4}
    )
    given = {"x": Estimate.exact(x), "w": Estimate.exact(graph.constants["w"])}
    assert 0 < estimate(graph.nodes[0], graph.bounds, given).error.item() < 2e-6


def test_nan_to_a_power_that_may_be_zero_may_be_one():
    x = np.float32([1e-9, 1])
    graph = chain({"x": x}, ("pow", [np.nan, "x"], {}))
    exponent = Estimate(x.astype(float), np.full(2, 1e-6))
    expected = estimate(graph.nodes[0], graph.bounds, {"x": exponent})
    assert expected.accepts(np.float32([1, 1])).tolist() == [True, False]


def test_a_pixel_that_fp32_cannot_place_is_unjudged():
    x = np.zeros((1, 1, 2**21), np.float32)
    attrs = {"size": (1, 9), "scales": (None, None), "align_corners": True}
    graph = chain({"x": x}, ("upsample_bilinear2d", ["x"], attrs))
    error = estimate(graph.nodes[0], graph.bounds, {"x": Estimate.exact(x)}).error
    assert (error[0, 0] == np.inf).tolist() == [False] * 4 + [True] * 5

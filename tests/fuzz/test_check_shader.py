from pathlib import Path

import numpy as np
import pytest

import texeltwin as tt
from texeltwin.accelerated.user_shader.runner import load_spirv
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.reference.ops import OPS

FOLDER = Path(__file__).parents[1] / "shaders"
AXIS_MAPS = [(0, 1, 2, 2), (2, 0, 1, 2), (1, 0, 2, 2)]


def add(op="add", negate=False, image="rgba32f", limits="outp.limits", **options):
    def params(out, a, b):
        hashed = {"outp.hashed": (out.hashed_layout, a.hashed_layout)}
        rest = {"outp.limits": out.logical_limits, "push.b_layout": b.hashed_layout}
        return {"alpha": 1, "negate": negate, **hashed, **rest}

    defaults = {
        "output": "t_out",
        "inputs": ["t_a", "t_b"],
        "params": params,
        "grid": lambda out, a, b: out.logical_limits,
        "defines": {"FORMAT": image, "LIMITS": limits},
        "axis_maps": AXIS_MAPS,
        "examples": 40,
    }
    return tt.check_shader(FOLDER / "add.glsl", op, **defaults | options)


def each(op, value, at="i", **options):
    defaults = {
        "output": "y",
        "inputs": ["x"],
        "params": lambda y, x: {"numel": y.numel},
        "defines": {"VALUE": value, "AT": at},
        "examples": 40,
    }
    return tt.check_shader(FOLDER / "each.glsl", op, **defaults | options)


def failure(check, *arguments, **options):
    with pytest.raises(tt.Mismatch) as caught:
        check(*arguments, **options)
    return caught.value


def test_every_kind_of_binding_works_under_the_validation_layer():
    tally = add("sub", negate=True, validate=True)
    assert tally.graphs == 40
    assert tally.coverage.combinations.keys() == {
        ("sub", "float32", "texture_3d", x) for x in range(3)
    }


def test_half_precision():
    assert add(image="rgba16f", dtype="float16", data=["signed", "unit"]).graphs == 40


def test_a_fault_that_a_plain_copy_shows_too_is_the_devices(monkeypatch):
    half = {"image": "rgba16f", "dtype": "float16", "data": ["special"], "shrink_seconds": 0}
    assert failure(add, negate=True, **half).finding.kind == "wrong value"
    call = ChildProcess.call

    def spoiling_infinity(*arguments):
        if isinstance(result := call(*arguments), tuple):
            result[0][np.isinf(result[0])] = np.nan
        return result

    monkeypatch.setattr(ChildProcess, "call", spoiling_infinity)
    assert failure(add, **half).finding.cause == "device fault with float16 textures"


def test_a_write_past_the_tensor_shows_only_if_it_can_be_resized():
    assert failure(add, limits="outp.limits + 1").finding.kind == "stray write"
    assert add(limits="outp.limits + 1", resize=False).graphs == 40


def test_a_fault_shrinks_to_the_first_size_that_shows_it():
    error = failure(each, "neg", "i < 6 ? -x[i] : x[i]", ranks=[1])
    assert (error.finding.index, error.finding.offset) == ((6,), 6)
    assert error.case.graph.inputs[0].shape == (7,)


def test_a_users_function_is_exact_unless_it_has_a_bound():
    ops = set(OPS)

    def square(x):
        assert set(OPS) == ops
        return x * x - 3

    assert each(square, "x[i] * x[i] - 3").graphs == 40
    assert "Give one" in str(failure(each, np.exp, "1.0001 * exp(x[i])"))
    assert each(np.exp, "1.0001 * exp(x[i])", bound=lambda y, x: 2e-4 * y).graphs == 40


def test_prepacked_weights_and_a_need_for_zero_padding():
    def check(**options):
        window = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1), "output_padding": (0, 0)}
        return tt.check_shader(
            FOLDER / "pointwise.glsl",
            "convolution",
            output="t_out",
            inputs=[
                "t_in",
                tt.Binding("t_kernel", prepack="pointwise"),
                tt.Binding("t_bias", prepack="bias"),
            ],
            shapes=lambda c, h, w, k: [(1, c, h, w), (k, c, 1, 1), (k,)],
            attrs={**window, "transposed": False, "groups": 1},
            params=lambda y, x, *_, **__: {"out_limits": y.extents, "in_texels": x.extents[2]},
            packed_dims=[2],
            data=["whole", "signed"],
            examples=30,
            **options,
        )

    assert check(zero_padding=True).graphs == 30
    assert np.isnan(failure(check).finding.got)


def test_some_cases_have_a_long_dim():
    short = {"value": "i < 30000 ? -x[i] : 0", "shrink_seconds": 0}
    assert each("neg", **short, sizes="small").large == 0
    assert failure(each, "neg", **short).finding.offset == 30000


def test_stripped_spirv_is_bound_by_numbers(tmp_path):
    words = np.frombuffer(load_spirv(FOLDER / "each.glsl", [], {"AT": "i", "VALUE": "-x[i]"}), "u4")
    kept, at = [words[:5]], 5
    while at < len(words):
        length, opcode = divmod(int(words[at]), 1 << 16)
        kept += [words[at : at + length]] * (opcode not in (5, 6))
        at += length
    np.concatenate(kept).tofile(path := tmp_path / "neg.spv")
    names = {"output": "binding0", "inputs": ["binding1"], "examples": 10}
    assert tt.check_shader(path, "neg", params=lambda y, x: {"push.0": y.numel}, **names).graphs
    path.write_bytes(path.read_bytes()[:42])
    with pytest.raises(tt.Error, match=r"neg\.spv: it is damaged"):
        tt.check_shader(path, "neg", **names)


def test_a_crash_is_a_finding_and_not_the_end_of_the_tests():
    error = failure(each, "neg", "-x[i]", at="i + 0x1fffff00", shrink_seconds=0)
    # A driver that drops the write leaves the output unwritten.
    assert error.finding.kind in ("crashed", "device lost", "wrong value")


def test_a_parameter_that_its_type_cannot_hold_is_refused():
    with pytest.raises(tt.Error, match="numel cannot hold"):
        each("neg", "-x[i]", params=lambda y, x: {"numel": 2**32 + y.numel})


def test_a_compile_error_names_the_users_file_and_line():
    with pytest.raises(tt.Error, match=r"each\.glsl:9: .*undefined_name"):
        each("neg", "undefined_name")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op": "plus"}, "unknown op"),
        ({"op": "softmax"}, "do not suit softmax"),
        ({"inputs": ["t_a", "t_c"]}, "name each tensor of add.glsl once: .*t_b"),
        ({"params": lambda *_: {}}, "must also give: alpha, outp.limits"),
        ({"params": lambda *_: {"beta": 1}}, "no parameter beta"),
        ({"dtype": "float16"}, "t_out is float16, but in add.glsl it holds float32"),
        ({"shapes": lambda n: [(n + 1,), (n + 2,)], "examples": 1}, "no valid case.*broadcast"),
        ({"include": "headers"}, "list of folders"),
        ({"packed_dims": [3]}, "packed_dim must be"),
        ({"data": ["noise"]}, "data must be"),
    ],
)
def test_bad_usage(options, message):
    with pytest.raises(tt.Error, match=message):
        add(**options)

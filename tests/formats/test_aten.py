"""The rules as an ExecuTorch file calls them, against the formulas in PyTorch."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import texeltwin as tt
from texeltwin.formats import aten
from texeltwin.formats.builder import Builder
from texeltwin.reference.dtypes import dtype_of
from texeltwin.reference.errors import UnsupportedError
from texeltwin.reference.graph import Placement
from texeltwin.reference.inputs import Dim, Input


@pytest.fixture(params=["reference", "vulkan"])
def backend(request):
    torch.manual_seed(0)
    return request.param


def add_input(b, name, x):
    """A file gives only upper bounds, so any size may vary."""
    return b.input(Input(name, dtype_of(x.numpy()), tuple(Dim(1, size) for size in x.shape)))


def build(name, *arguments, inputs=1, dtype=None):
    """One call. Its first tensors are the graph's inputs, and the rest are constants."""
    b, values = Builder(), list(arguments)
    places = [i for i, x in enumerate(values) if isinstance(x, torch.Tensor)]
    for i in places[:inputs]:
        values[i] = add_input(b, f"x{i}", values[i])
    for i in places[inputs:]:
        values[i] = b.constant(values[i].numpy())
    result = aten.call(b, name, values, dtype)
    return b.finish(result if isinstance(result, list) else [result])


def assert_gives(model, inputs, *wanted):
    got = list(map(torch.from_numpy, model(*inputs)))
    torch.testing.assert_close(got, list(wanted), rtol=1e-5, atol=1e-5)


def check(backend, graph, formula, *inputs):
    """At the upper bound, and with the first dim shrunk."""
    with tt.compile(graph, backend) as model:
        for given in (inputs, [x[:1] for x in inputs]):
            want = formula(*given)
            assert_gives(model, given, *want if isinstance(want, tuple) else [want])


def test_the_rules_need_no_pytorch():
    code = "import sys, texeltwin.formats.aten; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


DELEGATED = """
arange.start_step full full_like ones ones_like zeros zeros_like abs add.Tensor clamp cos div.Tensor
div.Tensor_mode exp gelu hardshrink hardsigmoid hardswish hardtanh minimum mul.Tensor neg relu rsqrt
pow.Tensor_Tensor sigmoid sin sqrt sub.Tensor tanh avg_pool2d convolution max_pool2d_with_indices
upsample_nearest2d.vec _weight_int8pack_mm addmm bmm linear mm _log_softmax _softmax amax amin
_native_batch_norm_legit_no_training mean.dim native_layer_norm sum.dim_IntList _to_copy cat clone
constant_pad_nd embedding flip index_select permute permute_copy repeat repeat_interleave.self_int
select.int select_copy.int slice.Tensor slice_copy.Tensor split_with_sizes_copy squeeze_copy.dims
unsqueeze_copy view_copy bitwise_and.Tensor bitwise_not bitwise_or.Tensor eq.Scalar eq.Tensor
ge.Scalar ge.Tensor gt.Scalar gt.Tensor le.Scalar le.Tensor logical_and logical_or lt.Scalar
lt.Tensor ne.Scalar where.self scalar_tensor leaky_relu log10 pow.Tensor_Scalar relu6 round tan
grid_sampler_2d max_pool2d pixel_shuffle upsample_bilinear2d.vec argmax argmin native_group_norm
var.dim expand_copy gather index.Tensor unfold_copy split.Tensor transpose.int index_put scatter.src
scatter.value fmod.Tensor remainder.Scalar bitwise_xor.Scalar logical_not isinf isnan sign erf
"""


def test_every_aten_op_of_the_delegates_has_a_rule():
    names = [f"aten.{x}" if "." in x else f"aten.{x}.default" for x in DELEGATED.split()]
    assert [name for name in names if aten.find(name) is None] == []


def test_rules_take_their_arguments_in_the_order_of_the_schema():
    """A `dtype` parameter in the wrong place would be given a layout or a flag."""
    for name, rule in aten.RULES.items():
        parameters = [p.name for p in rule.parameters if p.annotation is not Builder]
        if name.startswith("aten.") and "dtype" in parameters:
            _, packet, overload = name.split(".")
            schema = getattr(getattr(torch.ops.aten, packet), overload)._schema
            names = [argument.name for argument in schema.arguments]
            assert names[parameters.index("dtype") :][:1] in ([], ["dtype"]), name


X = torch.linspace(-9, 9, 120).view(2, 3, 4, 5)
WEIGHT = torch.linspace(-1, 1, 24).view(2, 3, 2, 2)
CONV = WEIGHT, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1.0


@pytest.mark.parametrize(
    ("name", "arguments", "dtype", "formula"),
    [
        ("aten._softmax.default", (0.0, False), None, lambda x: x.softmax(0)),
        ("aten.permute_copy.default", ([0.0, -1, 1.0, 2],), None, lambda x: x.permute(0, 3, 1, 2)),
        ("aten.slice_copy.Tensor", (-1, -2, 2**63 - 1, 1), None, lambda x: x[..., -2:]),
        ("aten.slice_copy.Tensor", (0, None, None), None, lambda x: x),
        ("aten.view_copy.default", ([-1, 60],), None, lambda x: x.flatten(1)),
        ("aten.clamp.default", (None, 1), "float32", lambda x: x.clamp(max=1)),
        ("aten.max_pool2d.default", ([2, 2], []), None, lambda x: F.max_pool2d(x, 2)),
        ("aten.mean.dim", ([-1, -2], 1, None), "float32", lambda x: x.mean((2, 3), True)),
        ("aten.full_like.default", (3.0, *[None] * 5), "int8", lambda x: (x * 0 + 3).char()),
        ("aten.repeat.default", ([2, 1, 1, 2],), None, lambda x: x.repeat(2, 1, 1, 2)),
        (
            "dim_order_ops._to_dim_order_copy.default",
            (None, None, None, None, False, [0, 1, 2, 3]),
            "int32",
            lambda x: x.int(),
        ),
        (
            "conv_with_clamp.default",
            (*CONV, 0.0, 6.0),
            None,
            lambda x: F.relu6(F.conv2d(x, WEIGHT)),
        ),
        ("et_vk.prepack.default", (), None, lambda x: x),
        (
            "et_vk.rms_norm.default",
            (X[0, 0, 0], 0.1),
            None,
            lambda x: F.rms_norm(x, [5], X[0, 0, 0], 0.1),
        ),
    ],
)
def test_arguments_as_a_file_holds_them(backend, name, arguments, dtype, formula):
    check(backend, build(name, X, *arguments, dtype=dtype), formula, X)


def test_a_fused_relu_is_a_relu():
    graph = build("et_vk.conv_with_clamp.default", X, *CONV, 0.0, 1.797e308)
    assert [node.op for node in graph.nodes] == ["convolution", "relu"]


def test_the_result_dtype_tells_a_whole_number_from_a_float(backend):
    x = torch.tensor([2**30 + 1, -5], dtype=torch.int32)
    check(backend, build("aten.add.Tensor", x, 2.0, 1.0, dtype="int32"), lambda x: x + 2, x)
    check(backend, build("aten.mul.Tensor", x, 2, dtype="float32"), lambda x: x * 2.0, x)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("aten.sort.default", (), "aten.sort"),
        ("aten.select.int", (0,), "too few"),
        ("aten.select.int", (4, 0), r"aten.select.int: dim 4 .* \(2, 3, 4, 5\)"),
        ("aten.mm.default", (WEIGHT,), "cannot multiply"),
    ],
)
def test_a_bad_call_names_the_op(name, arguments, message):
    with pytest.raises(tt.Error, match=message):
        build(name, X, *arguments)


def test_placing_a_value_twice_clones_it():
    b = Builder()
    buffer, texture = Placement("buffer", 0), Placement("texture_3d", 2)
    x = b.place(add_input(b, "x", X), buffer)
    assert b.place(aten.call(b, "aten.clone.default", [x, None]), buffer) == x
    y, z = b.place(x, texture), b.clone(b.constant(X.numpy()))
    graph = b.finish([y, z])
    assert [node.op for node in graph.nodes] == ["clone", "clone"]
    assert graph.placements == {"x": buffer, y.name: texture}


def test_symbolic_integers(backend):
    b, where = Builder(), torch.tensor([[0, 0], [1, 0]], dtype=torch.int32)
    x = add_input(b, "x", X)
    given = b.input(Input("where", "int32", (2, 2)))
    start = aten.call(b, "et_vk.select_as_symint.default", [given, 0, -1])
    count = aten.call(b, "sym_size.int", [x, -1])
    for name, other in (("mul", 3), ("sub", 1.0), ("floordiv", 4), ("add", start)):
        count = aten.call(b, name, [count, other])
    graph = b.finish([aten.call(b, "aten.slice_copy.Tensor", [x, 3, start, count, 1])])
    with tt.compile(graph, backend) as model:
        assert_gives(model, [X, where], X[..., 1:4])
        assert_gives(model, [X[..., :4], where * 2], X[..., 2:4])
    with pytest.raises(UnsupportedError, match="input"):
        aten.call(b, "et_vk.select_as_symint.default", [given.op("neg"), 0, 0])


def nibbles(first, second):
    return (first & 15 | second << 4).to(torch.uint8)


def test_int8_linear(backend):
    x, codes, scales = (
        torch.randn(3, 8),
        torch.randint(-128, 128, (5, 8)).char(),
        torch.rand(5) / 99,
    )
    graph = build("aten._weight_int8pack_mm.default", x, codes, scales)
    check(backend, graph, lambda x: F.linear(x, codes * scales[:, None]), x)
    assert "int8" in map(dtype_of, graph.constants.values())


@pytest.mark.parametrize("padding", [0, 8])
def test_linear_q4gsw(backend, padding):
    x, codes = torch.randn(2, 3, 12), torch.randint(16, (5, 12))
    scales, bias = torch.rand(3, 5), torch.randn(5)
    weight = (codes - 8) * scales.T.repeat_interleave(4, 1)
    packed = F.pad(nibbles(codes[:, ::2], codes[:, 1::2]), (0, padding))
    graph = build("et_vk.linear_q4gsw.default", x, packed, scales, 4, bias)
    check(backend, graph, lambda x: F.linear(x, weight, bias), x)


def test_linear_weight_int4(backend):
    x, codes, pairs = torch.randn(2, 3, 16), torch.randint(16, (5, 16)), torch.rand(2, 5, 2)
    scales, zeros = pairs.permute(2, 1, 0).repeat_interleave(8, 2)
    packed = nibbles(codes[:, 1::2], codes[:, ::2])
    graph = build("et_vk.linear_weight_int4.default", x, packed, 8, pairs, 2)
    check(backend, graph, lambda x: F.linear(x, (codes - 8) * scales + zeros), x)


@pytest.mark.parametrize(("stored", "shifted"), [("int8", True), (None, False), ("int4", False)])
def test_dequantize_per_channel_group(backend, stored, shifted):
    codes, scales, zeros = torch.randint(-8, 8, (3, 8)), torch.rand(3, 2), torch.randint(4, (3, 2))
    held = nibbles(codes[:, ::2], codes[:, 1::2]) if stored == "int4" else codes.char()
    name = "quantized_decomposed.dequantize_per_channel_group.default"
    graph = build(name, held, scales, zeros if shifted else None, -8, 7, stored, 4, None, inputs=0)
    want = (codes.view(3, 2, 4) - zeros[..., None] * shifted) * scales[..., None]
    with tt.compile(graph, backend) as model:
        assert_gives(model, [], want.flatten(1))
    assert [node.op for node in graph.nodes] == ["dequantize"]


def test_rotary_embedding(backend):
    q, k, angles = torch.randn(2, 3, 4, 6), torch.randn(2, 3, 2, 6), torch.randn(3, 3)

    def turned(x):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * torch.exp(1j * angles)[:, None]).flatten(-2)

    graph = build("et_vk.apply_rotary_emb.default", q, k, angles.cos(), angles.sin(), inputs=2)
    check(backend, graph, lambda q, k: (turned(q), turned(k)), q, k)


def test_grid_priors(backend):
    def formula(x):
        return (torch.cartesian_prod(*map(torch.arange, x.shape)).flip(1) + 0.5) * 8

    check(backend, build("et_vk.grid_priors.default", X[0, 0], 8, 0.5), formula, X[0, 0])


def test_sdpa(backend):
    q, k, v = torch.randn(3, 2, 2, 3, 4)
    mask = torch.randn(3, 3)
    graph = build("et_vk.sdpa.default", q, k, v, mask, None, inputs=3)
    check(backend, graph, lambda *qkv: F.scaled_dot_product_attention(*qkv, mask), q, k, v)


@pytest.mark.parametrize(("fused", "causal"), [(True, True), (False, True), (False, False)])
def test_attention_with_a_cache(backend, fused, causal):
    """The fused op takes its position as an integer, and the others read it from a tensor."""
    b, whole = Builder(), [torch.randn(1, 8, heads, 4) for heads in (4, 2, 2)]
    q, k, v = (add_input(b, name, x[:, :4]) for name, x in zip("qkv", whole))
    caches = [b.constant(np.zeros((1, 8, 2, 4), np.float32)) for _ in "kv"]
    options = [None, 0.0, causal, None]
    if fused:
        start = b.int_input("start", Dim(0, 7))
        result = aten.call(b, "sdpa_with_kv_cache.default", [q, k, v, *caches, start, 4, *options])
    else:
        given = b.input(Input("start", "int64", (1,)))
        start = aten.call(b, "et_vk.select_as_symint.default", [given, 0, 0])
        for value, cache in zip((k, v), caches):
            aten.call(b, "update_cache.default", [value, cache, start])
        result = aten.call(b, "llama.custom_sdpa.default", [q, *caches, start, *options])
    with tt.compile(b.finish([result]), backend) as model:
        for first, end in ((0, 4), (4, 5), (5, 7), (7, 8)):
            seen = [x[:, :end].transpose(1, 2) for x in whole]
            want = F.scaled_dot_product_attention(*seen, is_causal=causal, enable_gqa=True)
            inputs = [*(x[:, first:end] for x in whole), torch.tensor([first])]
            assert_gives(model, inputs, want.transpose(1, 2)[:, first:])
        with pytest.raises(tt.Error):
            model(*(x[:, :2] for x in whole), torch.tensor([7]))


def test_copy_channel_offset(backend):
    out = torch.randn(2, 6, 4, 5)
    with tt.compile(build("etvk.copy_channel_offset", X, 2, 1, 3, out), backend) as model:
        assert_gives(model, [X], torch.cat([out[:, :3], X[:, 1:], out[:, 5:]], 1))


def test_copy_offset_moves_whole_texels(backend):
    x, out = torch.randn(2, 8, 3, 4), torch.randn(2, 6, 4, 5)
    want = out.clone()
    # z runs over the batches, each with two texels of channels.
    want[0, 4:, 2:4, 0:3] = x[1, 0:2, 1:3, 1:4]
    want[1, :4, 2:4, 0:3] = x[1, 4:8, 1:3, 1:4]
    graph = build("etvk.copy_offset", x, [3, 2, 2], [1, 1, 2], [0, 2, 1], out)
    with tt.compile(graph, backend) as model:
        assert_gives(model, [x], want)


def test_folding_has_a_total_budget():
    b = Builder()
    x = b.constant(np.zeros((), "int8")).op("expand", shape=(2**20,))
    for _ in range(80):
        x = x.op("flip", dims=(0,))
    assert 0 < len(b.finish([x]).nodes) < 20

"""What a build for a GPU chooses by itself, run on whatever device there is."""

from contextlib import closing

import numpy as np
import pytest
from graphs import assert_right, chain, conv_attrs, whole

from texeltwin.reference import Dim, Graph, Input, Node, Options, Placement


@pytest.fixture
def gpu(vulkan, monkeypatch):
    monkeypatch.setattr(vulkan.device, "is_cpu", False)
    return vulkan


def shaders_of(verdict):
    return set(verdict.tally.coverage.shaders)


def attending(most, dtype="float32"):
    length = Dim(0, most, "length")
    inputs = (Input("q", dtype, (2, 7, 10)), *(Input(x, dtype, (2, length, 10)) for x in "kv"))
    return Graph(inputs, (Node("attention", ("q", "k", "v", None), "y", {"scale": 0.1}),), ("y",))


def attended(length, dtype="float32"):
    return [whole(2, n, 10, dtype=dtype, seed=i) for i, n in enumerate((7, length, length))]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_small_attention_is_one_kernel(gpu, dtype):
    runs = [attended(length, dtype) for length in (150, 1, 65)]
    verdict = assert_right(gpu, attending(150, dtype), *runs)
    assert shaders_of(verdict) == {"copy.comp", "attention.comp"}


@pytest.mark.parametrize(("most", "fused"), [(150, True), (1100, False)])
def test_attention_keeps_its_kernels_at_every_length(gpu, most, fused):
    with closing(gpu.compile(attending(most), Options())) as program:
        compiled = gpu.pipelines.created
        for length in (1, 8, 33):
            program.run(attended(length))
            assert any(x and x.shader == "attention" for x in program.commands()) == fused
        assert gpu.pipelines.created == compiled


def test_attention_to_no_keys_gives_zeros(gpu):
    with closing(gpu.compile(attending(9), Options())) as program:
        np.testing.assert_array_equal(program.run(attended(0))[0], np.zeros((2, 7, 10)))


def test_a_product_stops_loading_eights_when_its_depth_no_longer_suits(gpu):
    if not gpu.device.limits.cooperative:
        pytest.skip("this device has no cooperative matrices")
    depth = Dim(1, 256, "depth")
    inputs = (Input("a", "float16", (64, depth)), Input("b", "float16", (depth, 64)))
    graph = Graph(inputs, (Node("matmul", ("a", "b", None), "y", {"alpha": 1}),), ("y",))
    runs = [[whole(64, n, dtype="float16"), whole(n, 64, dtype="float16")] for n in (256, 12, 8)]
    verdict = assert_right(gpu, graph, *runs, specialized=("y",))
    wide = verdict.tally.coverage.shaders["matmul_tiled.comp (cooperative, wide)"]
    assert wide == 1


@pytest.mark.parametrize(("placements", "copies"), [({}, 2), ({"x": Placement("buffer")}, 3)])
def test_a_colour_image_is_cast_straight_into_texels(gpu, placements, copies):
    x, constants = whole(2, 3, 9, 7), {"w": whole(5, 3, 3, 3, dtype="float16")}
    steps = ("cast", ["x"], {"dtype": "float16"}), ("convolution", ["y0", "w", None], conv_attrs())
    graph = chain({"x": x}, *steps, constants=constants, placements=placements)
    assert (
        assert_right(gpu, graph, [x]).tally.coverage.combinations[
            "cast", "float32", "texture_3d", 2
        ]
        == 1
    )
    with closing(gpu.compile(graph, Options(specialized=()))) as program:
        program.run([x])
        assert [x.shader for x in program.commands() if x].count("copy") == copies


@pytest.mark.parametrize("storage", ["buffer", "texture_3d"])
@pytest.mark.parametrize("packed_dim", [1, 2])
def test_a_change_of_packing_goes_patch_by_patch(vulkan, storage, packed_dim):
    x = np.arange(2 * 32 * 16 * 48, dtype="float32").reshape(2, 32, 16, 48)
    graph = chain({"x": x}, ("neg", ["x"], {}), placements={"y0": Placement(storage, packed_dim)})
    assert_right(vulkan, graph, [x], specialized=())


@pytest.mark.parametrize(
    ("op", "operands", "attrs"),
    [("softmax", ["x"], {"dim": 1}), ("attention", ["x", "x", "x", None], {"scale": 0.01})],
)
def test_a_workgroup_limit_that_is_no_power_of_two(gpu, op, operands, attrs):
    x = whole(*((2, 5000) if op == "softmax" else (150, 8)))
    assert_right(gpu, chain({"x": x}, (op, operands, attrs)), [x], limits={"invocations": 100})


def test_a_detour_through_a_buffer_still_reads_weights_from_a_texture(gpu):
    x, constants = whole(1, 64, 8, 8, dtype="float16"), {"w": whole(32, 64, 3, 3, dtype="float16")}
    placements = {"x": Placement("buffer", 2), "y0": Placement("texture_3d", 0)}
    step = ("convolution", ["x", "w", None], conv_attrs())
    graph = chain({"x": x}, step, constants=constants, placements=placements)
    assert_right(gpu, graph, [x], limits={"loop_iterations": 2000})

"""Sizes past what one texture, descriptor, dispatch or loop can take, and the tuned kernels."""

from contextlib import closing

import numpy as np
import pytest
from graphs import assert_right, chain, conv_attrs, whole

from texeltwin.accelerated.vulkan.memory import Heap, Use
from texeltwin.reference import Options, UnsupportedError
from texeltwin.reference.errors import LimitError

LONG = 300_000  # Older lavapipes silently stop a loop at 65,535 iterations.
ALONG = {"dims": (1,), "keepdim": False}
WINDOW = {"kernel": (300, 300), "stride": (1, 1), "padding": (0, 0), "ceil_mode": False}


@pytest.mark.parametrize(
    ("op", "shape", "operands", "attrs"),
    [
        ("sum", (1, 10 * LONG), ["x"], ALONG),
        ("sum", (2, LONG, 2), ["x"], ALONG),
        ("argmax", (1, LONG), ["x"], {"dim": 1, "keepdim": False}),
        ("var", (1, LONG), ["x"], ALONG | {"correction": 1}),
        ("cumsum", (LONG,), ["x"], {"dim": 0}),
        ("softmax", (LONG,), ["x"], {"dim": 0}),
        ("layer_norm", (LONG,), ["x", None, None], {"rank": 1, "eps": 1e-5}),
        ("max_pool2d", (1, 300, 300), ["x"], WINDOW | {"dilation": (1, 1)}),
        ("avg_pool2d", (1, 300, 300), ["x"], WINDOW | {"count_include_pad": True, "divisor": None}),
        ("convolution", (1, LONG, 1, 1), ["x", "x", None], conv_attrs()),
    ],
)
def test_long_reductions(vulkan, op, shape, operands, attrs):
    x = whole(*shape)
    x.flat[-2] = 9  # What a loop that stops early would miss.
    assert_right(vulkan, chain({"x": x}, (op, operands, attrs)), [x])


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_long_products(vulkan, dtype):
    a, b = whole(2, LONG, dtype=dtype), whole(LONG, 3, dtype=dtype, seed=1)
    assert_right(
        vulkan, chain({"a": a, "b": b}, ("matmul", ["a", "b", None], {"alpha": 1})), [a, b]
    )


def test_a_loop_that_cannot_be_split_is_refused(vulkan):
    x = whole(1, 300, 300)
    graph = chain({"x": x}, ("max_pool2d_indices", ["x"], WINDOW | {"dilation": (1, 1)}))
    with pytest.raises(UnsupportedError, match="loop iterations"):
        vulkan.compile(graph, Options(limits={"loop_iterations": 65535}))


def test_too_wide_for_a_texture(vulkan):
    x = whole(2, 4 * vulkan.device.limits.image_2d + 1)
    verdict = assert_right(
        vulkan, chain({"x": x}, ("neg", ["x"], {})), [x], storage="texture_2d", packed_dim=0
    )
    assert verdict.tally.coverage.combinations["neg", "float32", "buffer", 0] == 1


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "limits",
    [
        {"buffer_bytes": 512},
        {"workgroups": 1},
        {"storage_16bit": 0},
        {"float_controls": 0},
        {"invocations": 32, "shared_bytes": 16384},
    ],
)
def test_lowered_limits(vulkan, dtype, limits):
    x, constants = whole(37, 21, dtype=dtype), {"w": whole(21, 19, dtype=dtype)}
    steps = ("matmul", ["x", "w", None], {"alpha": 1}), ("softmax", ["y0"], {"dim": 1})
    assert_right(vulkan, chain({"x": x}, *steps, constants=constants), [x], limits=limits)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("storage", ["buffer", "texture_3d"])
def test_a_product_too_deep_for_one_dispatch(vulkan, dtype, storage):
    a, b = whole(2, 3, 5001, dtype=dtype), whole(5001, 5, dtype=dtype, seed=1)
    steps = ("matmul", ["a", "b", "c"], {"alpha": 0.5}), ("relu", ["y0"], {})
    graph = chain({"a": a, "b": b}, *steps, constants={"c": whole(5, dtype=dtype)})
    options = {"limits": {"loop_iterations": 1010, "invocations": 32}, "storage": storage}
    verdict = assert_right(vulkan, graph, [a, b], packed_dim=2, **options)
    assert verdict.tally.coverage.shaders["matmul.comp (relu)"]


def test_a_dot_product_of_millions(vulkan):
    x = whole(1, 4_000_000)
    graph = chain({"a": x, "b": x.T}, ("matmul", ["a", "b", None], {"alpha": 1}))
    with closing(vulkan.compile(graph, Options())) as program:
        assert program.run([x, x.T])[0] == np.square(x, dtype="float64").sum()


def test_too_few_storage_buffers(vulkan):
    x = whole(5, 6)
    graph = chain({"x": x}, ("matmul", ["x", "w", None], {"alpha": 1}), constants={"w": x.T})
    # A generic kernel would also bind the absent bias and residual.
    assert_right(vulkan, graph, [x], limits={"storage_buffers": 4}, specialized=())
    with pytest.raises(LimitError, match="needs 3 storage buffers, and the device binds 2"):
        vulkan.compile(graph, Options(limits={"storage_buffers": 2}))


def test_no_allocation_is_larger_than_the_device_allows(vulkan, monkeypatch):
    device, sizes, allocate = vulkan.device, [], Heap._allocate
    monkeypatch.setattr(device, "limits", device.limits.lowered({"allocation_bytes": 50_000}))
    monkeypatch.setattr(Heap, "_allocate", lambda x, size: sizes.append(size) or allocate(x, size))
    x, weights = whole(64, 64), {f"w{i}": whole(64, 64, seed=i) for i in range(6)}
    steps = [("add", ["x", w], {}) for w in weights]
    steps += [("sub", [f"y{5 + i}", f"y{i}"], {}) for i in range(5)]
    assert_right(vulkan, chain({"x": x}, *steps, constants=weights), [x])
    assert 16_384 * 2 < max(sizes) <= 50_000


def test_memory_that_needs_a_feature_is_never_used(vulkan, monkeypatch):
    device_coherent = 0x40
    monkeypatch.setattr(vulkan.device, "_memory_flags", [1 | device_coherent, 0, 1])
    assert vulkan.device.memory_types(-1, *Use.DEVICE.value) == [2, 1]


@pytest.mark.parametrize("variant", range(0, 400_000, 40_004))
def test_specialized_tiles(vulkan, variant):
    """The campaign runs these mostly in their generic form, with small workgroups."""
    x, constants = whole(2, 18, 9, 7, dtype="float16"), {"w": whole(21, 18, 3, 2, dtype="float16")}
    graph = chain(
        {"x": x}, ("convolution", ["x", "w", None], conv_attrs(padding=(1, 0))), constants=constants
    )
    assert_right(vulkan, graph, [x], variants={"y0": variant})


def test_adaptive_pooling_without_int64(vulkan):
    x = whole(3, 11, 7)
    graph = chain({"x": x}, ("adaptive_avg_pool2d", ["x"], {"size": (4, 5)}))
    assert_right(vulkan, graph, [x], limits={"int64": 0})
    x = whole(1, 1, 50_000)
    graph = chain({"x": x}, ("adaptive_avg_pool2d", ["x"], {"size": (1, 49_000)}))
    assert_right(vulkan, graph, [x])
    assert_right(vulkan, graph, [x], limits={"int64": 0})


def test_long_attention_holds_only_a_band_of_its_scores(vulkan):
    x = whole(1, 8, 20_000, 4)
    graph = chain({"x": x}, ("attention", ["x", "x", "x", None], {"scale": 0.5}))
    with closing(vulkan.compile(graph, Options(specialized=()))) as program:
        assert program.memory.peak_bytes < 2**30  # All the scores would take 12 GB.

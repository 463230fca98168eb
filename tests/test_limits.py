"""Sizes past what one texture, descriptor, dispatch or loop can take, and the tuned kernels."""

from contextlib import closing

import numpy as np
import pytest
from graphs import assert_right, chain, conv_attrs, whole

from texeltwin.reference import Options, UnsupportedError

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
    assert verdict.tally.coverage["op neg float32 buffer 0"] == 1


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "limits",
    [
        {"buffer_bytes": 512},
        {"workgroups": 1},
        {"storage_16bit": 0},
        {"invocations": 32, "shared_bytes": 16384},
    ],
)
def test_lowered_limits(vulkan, dtype, limits):
    x, constants = whole(37, 21, dtype=dtype), {"w": whole(21, 19, dtype=dtype)}
    steps = ("matmul", ["x", "w", None], {"alpha": 1}), ("softmax", ["y0"], {"dim": 1})
    assert_right(vulkan, chain({"x": x}, *steps, constants=constants), [x], limits=limits)


def test_int64_is_refused_where_the_device_lacks_it(vulkan):
    with pytest.raises(UnsupportedError, match="no int64"):
        vulkan.compile(
            chain({"x": np.array([1])}, ("neg", ["x"], {})), Options(limits={"int64": 0})
        )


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
    with pytest.raises(UnsupportedError, match="int64"):
        vulkan.compile(graph, Options(limits={"int64": 0}))


def test_long_attention_holds_only_a_band_of_its_scores(vulkan):
    x = whole(1, 8, 20_000, 4)
    graph = chain({"x": x}, ("attention", ["x", "x", "x", None], {"scale": 0.5}))
    with closing(vulkan.compile(graph, Options(specialized=()))) as program:
        assert program.slots.peak_bytes < 2**30  # All the scores would take 12 GB.

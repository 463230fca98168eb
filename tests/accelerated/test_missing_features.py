"""What stands in for the features that phones lack, and for faulty fp16 image stores."""

from contextlib import closing

import numpy as np
import pytest
from graphs import assert_right, chain

from texeltwin.reference import Options
from texeltwin.reference.errors import DataError

NO_INT64 = {"int64": 0}
# On both sides of each word's sign bit, where a carry or a sign extension can be lost.
EDGES = [0, 1, 7, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**32 + 5, 3**30]
VALUES = np.array([*EDGES, *(-x for x in EDGES[1:])])
BINARY = ["add", "sub", "minimum", "maximum", "bitwise_and", "bitwise_or", "bitwise_xor"]
BINARY += ["eq", "ne", "lt", "le", "gt", "ge", "div_trunc", "floor_divide", "fmod", "remainder"]


@pytest.mark.parametrize("op", BINARY)
def test_emulated_int64_is_exact_for_every_pair(vulkan, op):
    inputs = {"a": VALUES[:, None], "b": VALUES[1:]}
    graph = chain(inputs, (op, ["a", "b"], {}))
    verdict = assert_right(vulkan, graph, [*inputs.values()], limits=NO_INT64, specialized=())
    assert verdict.tally.unjudged == 0


@pytest.mark.parametrize(
    ("op", "operands", "attrs"),
    [
        ("mul", ["x", -5003], {}),
        ("abs", ["x"], {}),
        ("sign", ["x"], {}),
        ("cumsum", ["x"], {"dim": 0}),
        ("amin", ["x"], {"dims": (0,), "keepdim": False}),
        ("argmax", ["x"], {"dim": 0, "keepdim": False}),
        ("cast", ["x"], {"dtype": "float32"}),
        ("cast", ["x"], {"dtype": "bool"}),
    ],
)
def test_emulated_int64_in_other_kernels(vulkan, op, operands, attrs):
    graph = chain({"x": VALUES}, (op, operands, attrs))
    assert assert_right(vulkan, graph, [VALUES], limits=NO_INT64).tally.unjudged == 0


def test_an_index_past_32_bits_does_not_wrap_into_range(vulkan):
    inputs = {"x": np.arange(5, dtype="float32"), "i": np.array([1, 2**32 + 1])}
    graph = chain(inputs, ("gather", ["x", "i"], {"dim": 0}))
    with closing(vulkan.compile(graph, Options(limits=NO_INT64))) as program:
        assert program.run([inputs["x"], np.array([1, 4])])[0].tolist() == [1, 4]
        with pytest.raises(DataError, match="out of range"):
            program.run([*inputs.values()])


@pytest.mark.parametrize("missing", ["half_stores", "float16", "float_controls"])
@pytest.mark.parametrize("storage", ["buffer", "texture_3d"])
def test_every_fp16_value_is_stored_without_the_feature(vulkan, storage, missing):
    x = np.arange(2**16, dtype="uint16").view("float16").reshape(16, 64, 64)
    graph = chain({"x": x}, ("clone", ["x"], {}))
    with closing(vulkan.compile(graph, Options(storage, limits={missing: 0}))) as program:
        (y,) = program.run([x])
    # Vulkan lets a device flush subnormals.
    np.testing.assert_array_equal(y, np.where((abs(x) < 2**-14) & (y == 0), 0, x))

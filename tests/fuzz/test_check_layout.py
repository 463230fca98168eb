import numpy as np
import pytest

import texeltwin as tt
from texeltwin.reference import Layout, prepack_conv

ARRAY = np.arange(1, 91, dtype=np.float32).reshape(2, 5, 3, 3)


def failure(**arguments):
    with pytest.raises(tt.Mismatch) as caught:
        tt.check_layout(**arguments)
    return caught.value


@pytest.mark.parametrize(
    ("storage", "ranks"), [("texture_3d", (0, 3)), ("texture_2d", (3,)), ("buffer", (2, 5))]
)
def test_right_functions_pass(storage, ranks):
    seen = []
    tt.check_layout(
        pack=lambda array, layout: seen.append(layout) or layout.pack(array).ravel(),
        unpack=lambda texels, layout: layout.unpack(texels),
        position=lambda index, layout: layout.position(index),
        index=lambda position, layout: layout.index_at(position),
        storage=storage,
        ranks=ranks,
    )
    assert {(len(x.sizes), x.packed_dim) for x in seen} == {(r, p) for r in ranks for p in range(3)}


def test_batches_that_are_not_padded_show_at_the_smallest_shape():
    def position(index, layout):
        n, c, h, w = index
        return (w, h, *divmod(n * layout.sizes[1] + c, 4))

    error = failure(position=position, ranks=[4], packed_dims=[2])
    assert "Layout((2, 1, 1, 1)" in str(error)
    assert (error.finding.index, error.finding.texel) == ((1, 0, 0, 0), (0, 0, 1))


def test_padding_must_be_zero_unless_excused():
    def pack(array, layout):
        return layout.pack(array - 7) + 7

    finding = failure(pack=pack).finding
    assert (finding.index, finding.lane, finding.got) == (None, 1, 7)
    tt.check_layout(pack=pack, ranks=[2], zero_padding=False)


def test_a_wrong_unpack_a_wrong_size_and_an_exception_are_findings():
    assert failure(unpack=lambda texels, x: np.flip(x.unpack(texels))).finding.index == (0,)
    assert failure(pack=lambda array, layout: array).finding.kind == "wrong shape"
    assert failure(index=lambda position, layout: 1 // 0).finding.kind == "raised"


@pytest.mark.parametrize("method", ["sliding_window", "pointwise", "depthwise", "transposed"])
def test_a_prepack_with_its_output_channels_reversed_is_caught(method):
    tt.check_layout(prepack=lambda weight: prepack_conv(weight, method), method=method)
    error = failure(prepack=lambda weight: prepack_conv(weight[::-1], method), method=method)
    assert "shape (2, 1, 1, 1)" in str(error)
    assert "holds element (1, 0, 0, 0)" in str(error)


def test_a_dump_is_told_which_layout_it_has(tmp_path):
    (path := tmp_path / "dump.bin").write_bytes(Layout(ARRAY.shape, 0).pack(ARRAY).tobytes())
    name = "Layout((2, 5, 3, 3), packed_dim=0, storage='texture_3d')"
    assert tt.check_layout(dump=path, array=ARRAY)[0] == name
    assert f"matches {name}" in str(failure(dump=path, array=ARRAY, layout=Layout(ARRAY.shape, 1)))
    weight = prepack_conv(ARRAY, "transposed")
    assert tt.check_layout(dump=weight, array=ARRAY) == ["prepack_conv(weight, 'transposed')"]


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_raw_memory_of_any_kind_is_a_dump(kind):
    layout = Layout(ARRAY.shape)
    assert tt.check_layout(dump=kind(layout.pack(ARRAY).tobytes()), array=ARRAY, layout=layout)


def test_a_function_that_returns_nothing_is_a_mismatch():
    assert "not as array(None" in str(failure(pack=lambda array, layout: None, storage="buffer"))


def test_a_damaged_dump_matches_nothing():
    layout = Layout(ARRAY.shape)
    texels = layout.pack(ARRAY)
    texels[2, 1, 0, 3] = -1
    error = failure(dump=texels, array=ARRAY, layout=layout)
    assert (error.finding.index, error.finding.texel) == ((1, 3, 1, 0), (0, 1, 2))
    assert "no known layout" in str(failure(dump=texels, array=ARRAY))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "give pack"),
        ({"pack": 3}, "are functions"),
        ({"pack": print, "storage": "image"}, "storage must be"),
        ({"pack": print, "ranks": [5]}, "no texture_3d layout"),
        ({"prepack": print, "method": "winograd"}, "method must be"),
        ({"dump": b"1234"}, "go together"),
        ({"dump": b"123", "array": ARRAY}, "cannot read"),
        ({"dump": "missing.bin", "array": ARRAY}, "cannot read"),
    ],
)
def test_bad_usage(arguments, message):
    with pytest.raises(tt.Error, match=message):
        tt.check_layout(**arguments)

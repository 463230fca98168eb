import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tables import counting, rows

from texeltwin.reference import Error, Layout, prepack_bias, prepack_conv
from texeltwin.reference.prepack import conv_packed_sizes


def test_metadata_table():
    for row in rows("metadata"):
        given = row["given"]
        layout = Layout(given["sizes"], given["packed_dim"], given["storage"])
        for dims in given["transposes"]:
            layout = layout.transpose(*dims)
        got = {key: np.asarray(getattr(layout, key)).tolist() for key in row["expect"]}
        assert got == row["expect"], given


def test_texel_table():
    for row in rows("texels"):
        layout = Layout(row["sizes"], row["packed_dim"], axis_map=row["axis_map"])
        assert layout.pack(counting(row["sizes"])).tolist() == row["texels"]


def test_prepack_table():
    for row in rows("prepack"):
        sizes = tuple(row["weight_sizes"])
        assert prepack_conv(counting(sizes), row["method"]).tolist() == row["texels"]
        assert list(conv_packed_sizes(sizes, row["method"])) == row["packed_sizes"]


@pytest.mark.parametrize("method", ["sliding_window", "transposed", "rows"])
def test_groups_are_packed_one_by_one(method):
    weight = counting((6, 5, 2, 3))
    each = [prepack_conv(part, method) for part in np.split(weight, 3)]
    np.testing.assert_array_equal(prepack_conv(weight, method, 3), np.concatenate(each, 1))


def test_bias():
    assert prepack_bias(counting([5])).tolist() == [[[[1, 2, 3, 4], [5, 0, 0, 0]]]]


@st.composite
def layouts(draw):
    storage = draw(st.sampled_from(["buffer", "texture_3d"]))
    sizes = (
        st.lists(st.integers(0, 3), max_size=8)
        if storage == "buffer"
        else st.lists(st.integers(0, 6), max_size=4)
    )
    axis_map = (*draw(st.permutations(range(3))), draw(st.integers(0, 2)))
    return Layout(draw(sizes), draw(st.integers(0, 2)), storage, axis_map)


@given(layouts())
def test_positions_agree_with_packing(layout):
    array = counting(layout.sizes)
    packed = layout.pack(array)
    np.testing.assert_array_equal(layout.unpack(packed), array, strict=True)
    for place in np.ndindex(packed.shape):
        position = (*place[2::-1], place[3]) if layout.is_texture else place
        index = layout.index_at(position)
        assert packed[place] == (0 if index is None else array[index])
        assert index is None or layout.position(index) == position


@given(layouts())
def test_a_transpose_moves_no_memory(layout):
    array = counting(layout.sizes)
    dims = range(len(layout.sizes))[-3 if layout.is_texture else 0 :]
    for pair in itertools.combinations(dims, 2):
        turned = layout.transpose(*pair)
        np.testing.assert_array_equal(turned.pack(array.swapaxes(*pair)), layout.pack(array))


def test_a_resize_can_grow_back_but_not_past_the_allocation():
    layout = Layout((2, 5, 3, 3))
    small = layout.resize((1, 2, 1, 3))
    assert small.logical_limits == (3, 1, 1)
    assert small.resize((2, 8, 3, 3)).image_extents == layout.image_extents
    with pytest.raises(Error, match="allocated"):
        small.resize((2, 9, 3, 3))


def test_reconfigure():
    layout = Layout((4, 6), 0, "buffer").reconfigure((2, 3, 2), (2, 0, 1))
    assert (layout.strides, layout.packed_dim) == ((3, 1, 6), 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Layout((1, 2, 3, 4), 0, "buffer", dim_order=(0, 0, 3, 3)), "dim_order"),
        (lambda: Layout((1,) * 5), "rank 4"),
        (lambda: Layout((1,) * 9, 0, "buffer"), "rank 8"),
        (lambda: Layout((5, 2, 2), 2, "texture_2d"), "depth 2"),
        (lambda: Layout((2, -1)), "negative"),
        (lambda: Layout((2.5,)), "integers"),
        (lambda: Layout((2,), 3), "packed_dim"),
        (lambda: Layout((2,), storage="image"), "storage"),
        (lambda: Layout((2,), axis_map=(0, 0, 2, 2)), "axis_map"),
        (lambda: Layout((2, 2, 2, 2)).transpose(0, 1), "batch"),
        (lambda: Layout((2, 2)).resize((2,)), "rank"),
        (lambda: Layout((2, 2)).pack(np.zeros(4)), "shape"),
        (lambda: prepack_conv(np.zeros((2, 2, 3, 3)), "depthwise"), "dim 1"),
    ],
)
def test_bad_layouts_are_refused(make, message):
    with pytest.raises(Error, match=message):
        make()

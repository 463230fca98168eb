"""A layout function under test: docs/testing-your-layout.md."""

import pytest

import texeltwin as tt


def position(index, layout):
    n, c, h, w = index
    texels_per_batch = (layout.sizes[1] + 3) // 4
    return (w, h, n * texels_per_batch + c // 4, c % 4)


def faulty_position(index, layout):
    n, c, h, w = index
    return (w, h, *divmod(n * layout.sizes[1] + c, 4))  # Forgets to pad each batch.


def test_position():
    tt.check_layout(position=position, ranks=[4], packed_dims=[2])


def test_unpadded_batches_are_caught():
    with pytest.raises(tt.Mismatch, match=r"Layout\(\(2, 1, 1, 1\)"):
        tt.check_layout(position=faulty_position, ranks=[4], packed_dims=[2])

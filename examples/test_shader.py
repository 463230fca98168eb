"""A shader under test: docs/testing-your-shader.md."""

from pathlib import Path

import pytest

import texeltwin as tt


def check_row_sum(**options):
    tt.check_shader(
        Path(__file__).with_name("row_sum.glsl"),
        "sum",
        output="t_out",
        inputs=["t_in"],
        attrs=lambda shape: {"dims": (len(shape) - 1,), "keepdim": True},
        params=lambda out, x, **_: {"out_limits": out.logical_limits, "in_sizes": tt.whcn(x.sizes)},
        packed_dims=[0],
        **options,
    )


def test_row_sum(texeltwin_device):
    check_row_sum(device=texeltwin_device)


def test_masking_by_multiplying_is_caught(texeltwin_device):
    with pytest.raises(tt.Mismatch, match=r"got nan(.|\n)*t_in: float32\[1\]"):
        check_row_sum(device=texeltwin_device, defines={"FAULTY": 1})

"""A runtime under test: docs/testing-your-runtime.md."""

import pytest
from hypothesis import Phase, given, settings
from tiny_runtime import Faulty, Tiny

import texeltwin as tt


def check(backend):
    @settings(
        max_examples=1000,
        deadline=None,
        derandomize=True,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
    )
    @given(tt.strategies.cases(backend))
    def agrees(case):
        tt.assert_agrees(case, backend=backend)

    agrees()


def test_tiny():
    check(Tiny())


def test_a_relu_that_drops_nan_is_caught():
    with pytest.raises(tt.Mismatch, match=r"wrong value: relu(.|\n)*got 0.0, expected nan"):
        check(Faulty())

"""Corners of convolution that a campaign seldom draws."""

import numpy as np
import pytest
import torch
from graphs import assert_right, chain, conv_attrs, whole

import texeltwin as tt
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.interpreter import Values, estimate


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "dilation"),
    [(1, 2, 1, 2), (3, 2, 0, 1), (5, 4, 3, 2), (4, 6, 1, 4), (2, 5, 0, 1)],
)
def test_a_transposed_convolution_keeps_an_infinite_weight_out_of_its_gaps(
    vulkan, kernel, stride, padding, dilation
):
    x, weight = np.abs(whole(1, 5, 2, 4)) + 1, whole(5, 3, kernel, kernel)
    weight[0, 0, 0, 0] = np.inf
    window = {"stride": (stride,) * 2, "padding": (padding,) * 2, "dilation": (dilation,) * 2}
    attrs = conv_attrs(transposed=True, **window)
    graph = chain({"x": x}, ("convolution", ["x", "w", None], attrs), constants={"w": weight})
    expected = torch.conv_transpose2d(
        torch.tensor(x).double(), torch.tensor(weight).double(), **window
    ).numpy()
    bound = estimate(graph.nodes[0], graph.bounds, Values(graph, [x], Estimate.exact))
    judged = bound.error < np.inf
    assert judged[0, 0].mean() > 0.8
    with tt.compile(graph) as model:
        np.testing.assert_array_equal(model(x)[0][judged], expected[judged])
    assert_right(vulkan, graph, [x], specialized=())

"""`interpolate` samples the pixels that PyTorch does, at every size."""

import pytest
from importing import assert_agrees, both_ways, imported, randn
from torch.export import Dim
from torch.nn import functional as F

import texeltwin as tt


@pytest.mark.parametrize("backend", ["reference", "vulkan"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize(("factor", "shape"), [(2.1, (8, 8)), (1.1, (8, 30)), (2.1, (8, 70))])
def test_a_factor_that_keeps_or_doubles_a_size(factor, shape, mode, backend):
    def function(x):
        return F.interpolate(x, scale_factor=factor, mode=mode)

    x = randn(1, 2, *shape)
    assert_agrees(tt.compile(tt.from_torch(function, (x,)), backend), function, x)


@both_ways
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize("factor", [0.7, 1.1, 2.1])
def test_a_factor_at_dynamic_sizes(factor, mode, route):
    def function(x):
        return F.interpolate(x, scale_factor=factor, mode=mode)

    graph = imported(route, function, (randn(1, 1, 70, 38),), [{2: Dim.AUTO, 3: Dim.AUTO}])
    with tt.compile(graph, "vulkan" if route == "pt2" else "reference") as model:
        for shape in ((8, 8), (70, 5), (10, 30), (33, 21)):
            assert_agrees(model, function, randn(1, 1, *shape))

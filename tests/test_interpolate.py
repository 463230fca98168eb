"""`interpolate` samples the pixels that PyTorch does, at every size."""

import pytest
import torch
from torch.nn import functional as F

import texeltwin as tt


@pytest.mark.parametrize("backend", ["reference", "vulkan"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize(("factor", "shape"), [(2.1, (8, 8)), (1.1, (8, 30)), (2.1, (8, 70))])
def test_a_factor_that_keeps_or_doubles_a_size(factor, shape, mode, backend):
    def function(x):
        return F.interpolate(x, scale_factor=factor, mode=mode)

    x = torch.randn(1, 2, *shape, generator=torch.Generator().manual_seed(0))
    (got,) = tt.compile(tt.from_torch(function, (x,)), backend)(x)
    torch.testing.assert_close(torch.from_numpy(got), function(x), rtol=0, atol=1e-4)

"""Imports a PyTorch program as a module or through a .pt2 file, and holds it to eager PyTorch."""

import copy
import tempfile
from pathlib import Path

import pytest
import torch
from exported import Net
from torch.utils import _pytree as pytree

import texeltwin as tt

both_ways = pytest.mark.parametrize("route", ["from_torch", "pt2"])


def as_module(function):
    return function if isinstance(function, torch.nn.Module) else Net(lambda _, *x: function(*x))


def imported(route, function, inputs, dims=None):
    """`dims` has an entry for each input. The module is left as it was."""
    module, shapes = as_module(function), dims and (tuple(dims),)
    if route == "from_torch":
        return tt.from_torch(module, inputs, shapes)
    program = torch.export.export(copy.deepcopy(module), inputs, dynamic_shapes=shapes)
    with tempfile.TemporaryDirectory() as folder:
        torch.export.save(program, Path(folder) / "model.pt2")
        return tt.load(Path(folder) / "model.pt2")


def assert_agrees(model, function, *inputs, tolerance=1e-4):
    got = [torch.from_numpy(x) for x in model(*inputs)]
    with torch.no_grad():
        want = [torch.as_tensor(x) for x in pytree.tree_leaves(function(*inputs))]
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))

"""With precision="fp16", what eager PyTorch gets right in half stays right."""

import json

import numpy as np
import pytest
import torch
from commands import run_here
from exported import Net
from importing import assert_agrees, both_ways, imported, randn
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import texeltwin as tt
from texeltwin.formats.case import Case, dumps
from texeltwin.reference import Options
from texeltwin.reference.rewrite import in_precision


def rms_norm(x):
    wide = x.to(torch.float32)
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


FUNCTIONS = {
    "softplus": lambda x: F.softplus(x / 30),
    "normalize": F.normalize,
    "std": lambda x: x.std(),
    "cosine": lambda x: F.cosine_similarity(x, x + x.flip(0)),
    "addcmul": lambda x: torch.addcmul(x.abs(), x, x, value=1e-3),
    "own cast": rms_norm,
    "own dtype": lambda x: x.abs().sum(dtype=torch.float32).log(),
    "filled mask": lambda x: x.masked_fill(x > -1e4, -1e9).softmax(1) * 768,
    "scaled mask": lambda x: ((x > -1e4) * -1e9).softmax(1) * 768,
}


@both_ways
@pytest.mark.parametrize("backend", ["reference", "vulkan"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_steps_that_need_fp32_keep_it(name, backend, route):
    function, x = FUNCTIONS[name], randn(4, 768) * 300
    with tt.compile(imported(route, function, (x,)), backend, precision="fp16") as model:
        assert_agrees(model, function, x, tolerance=5e-3)


def test_positions_keep_fp32_at_a_dynamic_size():
    def function(x):
        return F.interpolate(x, scale_factor=1.5, mode="bicubic")

    graph = imported("from_torch", function, (randn(1, 1, 4, 600),), [{3: Dim.AUTO}])
    model = tt.compile(graph, "reference", precision="fp16")
    assert_agrees(model, function, randn(1, 1, 4, 555), tolerance=5e-3)


def test_a_span_ends_at_the_next_product():
    layers = Net(lambda _, x: rms_norm(x)), nn.Linear(8, 8), nn.ReLU()
    graph = in_precision(tt.from_torch(nn.Sequential(*layers), (randn(2, 8),)), "fp16")
    dtypes = {node.op: graph.bounds[node.output].dtype for node in graph.nodes}
    assert [dtypes[op] for op in ("mean", "matmul", "relu")] == ["float32", "float16", "float16"]


def overflowing():
    """The square passes 65504, and the root brings it back."""
    module = Net(lambda m, x: m.layers[0](x * 2).sqrt(), Net(lambda _, x: x * x))
    x = randn(8).abs() + 200
    return module, x, imported("from_torch", module, (x,))


@pytest.mark.parametrize("name", ["layers.0", "layers", "0", "layers.*"])
def test_the_user_names_modules_to_keep(name):
    module, x, graph = overflowing()
    assert np.isinf(tt.compile(graph, "reference", precision="fp16")(x)).all()
    model = tt.compile(graph, "reference", precision="fp16", keep_fp32=[name])
    assert_agrees(model, module, x, tolerance=2e-3)


@pytest.mark.parametrize(
    ("precision", "name", "message"),
    [("fp16", "layer", "no node comes from"), (None, "layers", "only with precision fp16")],
)
def test_a_name_that_would_do_nothing_is_refused(precision, name, message):
    with pytest.raises(tt.Error, match=message):
        tt.compile(overflowing()[2], "reference", precision=precision, keep_fp32=[name])


def test_check_keeps_them_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, x, graph = overflowing()
    assert tt.check(graph, x, backend="reference", precision="fp16", keep_fp32=["layers"]).ok
    (tmp_path / "m.case").write_bytes(dumps(Case(graph, Options(), ([x.numpy()],))))
    np.save("x.npy", x.numpy())
    command = ["check", "m.case", "--inputs=x.npy", "--precision=fp16", "--backend=reference"]
    assert run_here(*command, "--json=r.json") == 1
    assert json.loads((tmp_path / "r.json").read_text())["findings"][0]["origin"] == "layers.0"
    assert run_here(*command, "--keep-fp32=layers.0") == 0

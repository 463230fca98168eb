"""Archives as `torch.export.save` writes them, and hostile ones."""

import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from exported import Net
from model_files import CORPUS, rezipped
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import texeltwin as tt
from texeltwin.reference import UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore")


def saved(folder, module, inputs, dynamic=None, functional=False):
    program = torch.export.export(copy.deepcopy(module).eval(), inputs, dynamic_shapes=dynamic)
    torch.export.save(program.run_decompositions({}) if functional else program, folder / "a.pt2")
    return tt.load(folder / "a.pt2")


def assert_agrees(graph, module, runs, precision=None, tolerance=1e-5):
    model = tt.compile(graph, "reference", precision=precision)
    for inputs in runs:
        outputs, expected = model(*inputs), module.eval()(*inputs)
        for got, want in zip(outputs, expected, strict=True):
            want = want.float() if want.dtype == torch.bfloat16 else want
            np.testing.assert_allclose(
                got, want.numpy(force=True), tolerance, tolerance, strict=True
            )


def keywords(m, x):
    with torch.no_grad():
        y = m.layers[0](x)
    return (
        torch.add(x, y, alpha=2),
        x.div(0.3, rounding_mode="trunc"),
        F.gelu(y, approximate="tanh"),
        x.var(dim=1, correction=0, keepdim=True),
        F.scaled_dot_product_attention(x, y, y, is_causal=True, scale=0.2),
        torch.arange(3, dtype=torch.int32).to(torch.float16),
        x.masked_fill(x > 0, float("-inf"))[:, torch.tensor([2, 0])],
        F.pad(F.elu(x), (2, 1), "reflect"),
        x.std(1),
        x[0].T @ x.mT[1].T,
        (x + 1).zero_(),
        *x.max(1),
        *x.split([1, 3], -1),
    )


def writes(m, x):
    y = (x * 2).relu_()
    y[:, 1:][0] += 1
    m.total.add_(y)
    m.history[1:] = m.history[:-1].clone()
    m.history[0] = x.sum()
    m.history.narrow(0, -2, 2).mul_(0.5)
    return y, m.total * 1, m.history * 1


def test_keywords_subgraphs_and_several_results(tmp_path):
    module, x = Net(keywords, nn.Linear(4, 4)), torch.randn(2, 3, 4)
    assert_agrees(saved(tmp_path, module, (x,)), module, [(x,)])


@pytest.mark.parametrize("functional", [False, True])
def test_writes_in_place_and_through_views(functional, tmp_path):
    module = Net(writes, total=torch.ones(2, 3), history=torch.arange(3.0))
    runs = [(torch.randn(2, 3),) for _ in range(3)]
    assert_agrees(saved(tmp_path, module, runs[0], functional=functional), module, runs)


def test_a_write_is_seen_through_an_earlier_view(tmp_path):
    def function(_, x):
        y = x + 1
        view = y.view(-1)
        y.relu_()
        return (view * 2,)

    module, x = Net(function), torch.linspace(-3, 3, 6).view(2, 3)
    assert_agrees(saved(tmp_path, module, (x,)), module, [(x,)])


def test_a_network_with_plain_writes_in_place_opens_without_pytorch(tmp_path):
    module = Net(lambda m, x: (m.layers[0](x).add_(x).relu_(),), nn.Conv2d(2, 2, 1))
    x = torch.randn(1, 2, 3, 3)
    assert_agrees(saved(tmp_path, module, (x,)), module, [(x,)])
    code = "import sys, texeltwin; texeltwin.load(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.pt2"], check=True)


def test_dynamic_sizes_keep_their_ranges_and_ties(tmp_path):
    module = Net(lambda _, x, y: (x.reshape(y.shape[0] * 3, 2) + x.shape[0], y[: y.shape[0] - 1]))
    n = Dim("n", min=3, max=6)
    runs = [(torch.randn(2 * size, 3), torch.randn(size)) for size in (4, 6, 3)]
    graph = saved(tmp_path, module, runs[0], (({0: 2 * n}, {0: n}),))
    assert_agrees(graph, module, runs)
    with pytest.raises(tt.Error, match="to match"):
        graph.output_shapes((8, 3), (5,))


def test_strided_and_bfloat16_weights(tmp_path):
    whole = torch.randn(4, 6).bfloat16()
    module = Net(lambda m, x: (x @ m.a + m.b,), a=whole.T[1::2], b=whole[1:2, :4].expand(2, 4))
    x = torch.randn(2, 3).bfloat16()
    graph = saved(tmp_path, module, (x,))
    assert graph.replaced_dtypes == ("bfloat16",)
    assert_agrees(graph, module, [(x,)], "fp32", 0.03)


def test_unsupported_ops_are_listed_with_their_modules(tmp_path):
    module = Net(lambda m, x: m.layers[0](x.sort()[0].relu()), Net(lambda _, x: x.lgamma()))
    with pytest.raises(UnsupportedError, match=r"aten.sort.*\n  aten.lgamma.* \(in layers.0\)"):
        saved(tmp_path, module, (torch.randn(3),))


def test_nodes_have_their_module_paths():
    graph = tt.load(CORPUS / "vulkan-dynamic_conv/model.pt2")
    assert [node.origin for node in graph.nodes] == ["s.0", "s.1", "s.2", "s.3"]


def rewritten(folder, change):
    data = (CORPUS / "vulkan-dynamic_conv/model.pt2").read_bytes()
    (folder / "new.pt2").write_bytes(rezipped(data, change))
    return folder / "new.pt2"


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_in_an_archive_is_run(tmp_path):
    mark = tmp_path / "ran"
    payload, code = pickle.dumps(Touch(mark)), json.dumps(f"open({str(mark)!r}, 'w')")[1:-1]
    assert tt.load(
        rewritten(tmp_path, lambda name, x: payload if name.endswith(".pt") else x)
    ).nodes

    def pickled(name, data):
        return payload if "weight_" in name else data.replace(b'pickle": false', b'pickle": true')

    with pytest.raises(tt.Error, match="pickled"):
        tt.load(rewritten(tmp_path, pickled))
    with pytest.raises(UnsupportedError, match="is not scale"):
        tt.load(rewritten(tmp_path, lambda _, x: x.replace(b"Symbol(", f"{code} or (".encode())))
    assert not mark.exists()


@pytest.mark.parametrize("op", [b"aten.from_file.default", b"aten.save.default", b"os.system"])
def test_an_archive_cannot_name_a_function_that_reaches_outside(op, tmp_path):
    path = rewritten(tmp_path, lambda _, x: x.replace(b"aten.relu.default", op))
    with pytest.raises(UnsupportedError, match="not an op that we can import"):
        tt.load(path)


def test_sizes_in_an_archive_are_checked(tmp_path, monkeypatch):
    with pytest.raises(tt.Error, match=r"constant of shape \(162,\) has 10 bytes"):
        tt.load(rewritten(tmp_path, lambda name, x: x[:10] if name.endswith("weight_0") else x))
    monkeypatch.setattr("texeltwin.formats.unpacking.ALWAYS_ALLOWED", 0)
    with pytest.raises(tt.Error, match="would unpack to"):
        tt.load(rewritten(tmp_path, lambda name, x: bytes(2**22) if name.endswith(".pt") else x))


def test_native_batch_norm_gives_as_many_results_as_the_file_declares(tmp_path):
    class Norm(nn.BatchNorm1d):
        def forward(self, x):
            statistics = self.running_mean, self.running_var
            return torch.native_batch_norm(x, None, None, *statistics, False, 0.1, 1e-5)[:1]

    inputs = (torch.randn(2, 3),)
    assert_agrees(saved(tmp_path, Norm(3), inputs), Norm(3), [inputs])

"""What `from_torch` promises about a program as a whole. Single ops are in test_opinfo.py."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torch.utils import _pytree as pytree

import texeltwin as tt
from texeltwin.reference.errors import DataError, UnsupportedError
from texeltwin.reference.inputs import IntInput


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_agrees(model, function, *inputs):
    got = [torch.from_numpy(x) for x in model(*pytree.tree_leaves(inputs))]
    want = [torch.as_tensor(x) for x in pytree.tree_leaves(function(*inputs))]
    torch.testing.assert_close(got, want, equal_nan=True)


def imported(function, *inputs, dynamic_shapes=None, runs=()):
    """The graph, after checking it on the example and on each further run."""
    graph = tt.from_torch(function, inputs, dynamic_shapes)
    model = tt.compile(graph, "reference")
    for arguments in (inputs, *runs):
        assert_agrees(model, function, *arguments)
    return graph


def ops(graph):
    return [node.op for node in graph.nodes]


def test_hot_ops_stay_whole():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU6(inplace=True), nn.Dropout()
    module = nn.Sequential(*layers, nn.Linear(6, 5), nn.LayerNorm(5), nn.GELU("tanh")).eval()
    graph = imported(module, torch.randn(2, 3, 8, 8))
    assert ops(graph) == ["convolution", "batch_norm", "clamp", "matmul", "layer_norm", "gelu_tanh"]
    assert [node.origin for node in graph.nodes] == ["0", "1", "2", "4", "5", "6"]


def test_an_exported_program_is_taken_as_it_is_or_decomposed(tmp_path):
    module = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x = torch.randn(2, 5, 8)
    program = torch.export.export(module, (x,), dynamic_shapes=[{1: Dim("n", max=9)}])
    torch.export.save(program, tmp_path / "model.pt2")
    for each in (program, program.run_decompositions(), torch.export.load(tmp_path / "model.pt2")):
        assert_agrees(tt.compile(tt.from_torch(each), "reference"), module, torch.randn(2, 7, 8))


def test_nested_and_keyword_arguments_are_flattened_and_keep_their_names():
    def function(Image, pair, scale, *, shift):
        return {"sum": Image * scale + pair[0], "rest": (None, pair[1] - shift, 3)}

    a, b, c, d = torch.randn(4, 3)
    graph = tt.from_torch(function, (a, (b, c), 2.0), kwargs={"shift": d})
    assert [x.name for x in graph.inputs] == ["Image", "pair_0", "pair_1", "shift"]
    got = list(map(torch.from_numpy, tt.compile(graph, "reference")(a, b, c, d)))
    torch.testing.assert_close(got, [a * 2 + b, c - d, torch.tensor(3)])


def test_a_builtin_with_an_array_as_its_example():
    assert ops(tt.from_torch(torch.relu, np.ones(3, np.float32))) == ["relu"]


def test_an_op_with_no_rule_is_decomposed():
    lstm = nn.LSTM(3, 4, bidirectional=True)
    imported(lambda x: lstm(x)[0], torch.randn(5, 2, 3))


def test_one_tensor_given_twice_is_two_inputs():
    x = torch.randn(3)
    imported(lambda a, b: a - 2 * b, x, x, runs=[(x, torch.randn(3))])


def test_an_input_or_a_constant_may_be_an_output():
    graph = imported(lambda x, unused: (x, x.clone(), torch.ones(2)), torch.randn(3), torch.ones(1))
    assert graph.nodes == ()


def test_constants_fold_even_through_ops_that_we_lack_and_dead_code_goes():
    table = torch.randn(4, 4)

    def function(x):
        x.sort()
        return x @ torch.linalg.inv(table.sort().values).t() + torch.arange(4).cumprod(0)

    graph = imported(function, torch.randn(2, 4))
    assert ops(graph) == ["matmul", "add"]
    assert len(graph.constants) == 2


def test_a_large_expansion_is_not_folded():
    row = torch.randn(4096)
    graph = tt.from_torch(lambda x: x + row.expand(4096, -1), (torch.randn(1),))
    assert sum(x.size for x in graph.constants.values()) == 4096


def test_the_graph_does_not_follow_later_changes_to_the_module():
    module, x = nn.Linear(3, 3), torch.randn(1, 3)
    model = tt.compile(tt.from_torch(module, (x,)), "reference")
    (before,) = model(x)
    nn.init.zeros_(module.weight), nn.init.zeros_(module.bias)
    np.testing.assert_array_equal(model(x)[0], before)


class Cache(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("cache", torch.zeros(8, 2))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64), persistent=False)

    def forward(self, x, position):
        self.calls += 1
        return self.write(self.cache, x, position).sum(0) * self.calls


def by_index(cache, x, position):
    cache[position + torch.arange(x.shape[0])] = x
    return cache


def by_slice(cache, x, position):
    start = position[0].item()
    torch._check(start >= 0)
    torch._check(start + x.shape[0] <= 8)
    cache.narrow(0, start, x.shape[0]).copy_(x)
    return cache[: start + x.shape[0]]


@pytest.mark.parametrize("backend", ["reference", "vulkan", "torch"])
@pytest.mark.parametrize("write", [by_index, by_slice])
def test_a_mutated_buffer_becomes_state(write, backend):
    shapes = [{0: Dim("n", min=1, max=4)}, None]
    graph = tt.from_torch(Cache(write), (torch.randn(3, 2), torch.tensor([0])), shapes)
    assert {state.name for state in graph.states} == {"cache", "calls"}
    with tt.compile(graph, backend) as model:
        for _ in range(2):
            eager = Cache(write)
            for length, start in ((4, 0), (1, 4), (2, 5), (1, 7)):
                assert_agrees(model, eager, torch.randn(length, 2), torch.tensor([start]))
            with pytest.raises(tt.Error):
                model(torch.randn(2, 2), torch.tensor([7]))
            model.reset()


def test_a_mutated_input_is_an_extra_output():
    x = torch.ones(3)
    graph = tt.from_torch(lambda x: x.mul_(2) + 1, (x,))
    np.testing.assert_array_equal(tt.compile(graph, "reference")(x), [[3] * 3, [2] * 3])
    assert x.tolist() == [1] * 3


def test_a_write_is_seen_through_every_alias():
    def function(x):
        y = x + 1
        row, same = y[0], y.contiguous()
        same.relu_()
        y[:, 1] = 7
        return row * 2, y, (x.half() * 2).add_(x)

    imported(function, torch.randn(2, 3))


def test_no_grad_and_autocast_blocks():
    def function(x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            y = x.sin()
        return y + x

    imported(function, torch.randn(3))


def test_all_unsupported_ops_are_in_one_error():
    class Module(nn.Module):
        def __init__(self):
            super().__init__()
            self.volume = nn.Conv3d(1, 1, 1)

        def forward(self, x):
            picked = x.sort().values.lgamma().nonzero().float().digamma()
            return picked, self.volume(x[None, None]), torch.fft.fft(x).abs(), torch.rand(2)

    with pytest.raises(UnsupportedError) as error:
        tt.from_torch(Module(), (torch.randn(2, 3),))
    for name in ("sort", "lgamma", "nonzero", "digamma", "conv3d", "(in volume)", "fft", "rand"):
        assert name in str(error.value)


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(3), nn.Dropout(), nn.Dropout(inplace=True)])
def test_training_mode_is_refused(layer):
    with pytest.raises(tt.Error, match=r"\.eval\(\)"):
        tt.from_torch(nn.Sequential(nn.Linear(3, 3), layer), (torch.randn(2, 3),))


@pytest.mark.parametrize(
    ("module", "args", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, (torch.ones(2),), "export failed"),
        (nn.Linear(3, 3), (), "export failed"),
        ("model.pt", (), "expected a module"),
        (lambda z: z + 1, (torch.ones(2, dtype=torch.complex64),), "'z'.*complex64"),
    ],
)
def test_bad_arguments_give_an_error(module, args, message):
    with pytest.raises(tt.Error, match=message):
        tt.from_torch(module, args)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_other_floats_need_a_precision(dtype):
    module, x = nn.Linear(3, 2).to(getattr(torch, dtype)), torch.randn(1, 3)
    x = x.to(module.weight.dtype)
    graph = tt.from_torch(module, (x,))
    with pytest.raises(UnsupportedError, match=dtype):
        tt.compile(graph, "reference")
    (got,) = tt.compile(graph, "reference", precision="fp32")(x)
    torch.testing.assert_close(torch.from_numpy(got), module.float()(x.float()))


def test_float64_used_only_for_constants_keeps_its_precision_and_needs_none():
    def function(x):
        return x + (torch.arange(3, dtype=torch.float64) * 1e9 + 0.1).sin().float()

    assert imported(function, torch.randn(3)).replaced_dtypes == ()


def test_half_model():
    module = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.GroupNorm(1, 3)).half().eval()
    program = torch.export.export(module, (x := torch.randn(2, 2, 4).half(),))
    (got,) = tt.compile(tt.from_torch(program.run_decompositions()), "reference")(x)
    want = module.float()(x.float()).half()
    torch.testing.assert_close(torch.from_numpy(got), want, rtol=0, atol=2**-7)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64])
def test_large_integers_behave_as_in_pytorch(dtype):
    def function(x):
        big = x.long() * (2**40 + 1) + (2**62 + 1)
        return x + 2**33 + 300, x < -1, x == 2**32 + 44, big, big // 7, big.sum(), x.cumsum(0)

    imported(function, torch.tensor([0, 44, 127]).to(dtype))


def test_a_number_that_cannot_be_stored_is_an_error_as_in_pytorch():
    with pytest.raises(tt.Error, match="int8"):
        tt.from_torch(lambda x: x.clamp(max=300), (torch.ones(2, dtype=torch.int8),))


def test_half_is_compared_with_a_rounded_number_but_scaled_by_an_exact_one():
    imported(lambda x: (x == 0.1, x * 1e5, x / 1e5), torch.tensor([0.1, 1e-3, 6e4]).half())


def test_each_of_several_indices_is_range_checked():
    x, rows, columns = torch.randn(3, 4), torch.tensor([0, -3]), torch.tensor([-1, 3])
    model = tt.compile(imported(lambda x, i, j: x[i, j], x, rows, columns), "reference")
    with pytest.raises(DataError, match="index 4"):
        model(x, rows, torch.tensor([4, 0]))


def test_tied_and_derived_dims():
    n = Dim("n", min=2, max=6)

    def inputs(size):
        return torch.randn(2 * size + 1), torch.randn(size), torch.randn(size)

    def function(odd, a, b):
        return odd[1:].view(-1, 2).sum(1) + a * b + torch.arange(a.shape[0])

    shapes = [{0: 2 * n + 1}, {0: n}, {0: n}]
    graph = imported(function, *inputs(3), dynamic_shapes=shapes, runs=[inputs(2), inputs(6)])
    assert graph.output_shapes((11,), (5,), (5,)) == ((5,),)
    for sizes in ((11, 5, 4), (10, 5, 5), (15, 7, 7), (3, 1, 1)):
        with pytest.raises(tt.Error, match="input"):
            graph.output_shapes(*((size,) for size in sizes))


@pytest.mark.parametrize("dim", [Dim("n"), Dim.AUTO, Dim.DYNAMIC])
def test_a_dim_with_no_maximum_is_bounded_by_its_example(dim):
    graph = imported(
        lambda x: x + 1, torch.ones(5), dynamic_shapes=[{0: dim}], runs=[(torch.ones(1),)]
    )
    with pytest.raises(tt.Error, match="bound of 5"):
        graph.output_shapes((6,))


def test_a_dynamic_int_is_an_input():
    def function(x, count):
        return x[:count] * count, torch.arange(count * 2 + 1)

    x = torch.randn(8)
    graph = imported(function, x, 6, dynamic_shapes=[None, Dim.DYNAMIC], runs=[(x, 3), (x, 1)])
    assert isinstance(graph.inputs[1], IntInput)


@pytest.mark.parametrize(
    ("test", "taken", "other"),
    [
        (lambda h, w: h > w, (5, 4), (4, 4)),
        (lambda h, w: h + w >= 9, (5, 4), (4, 4)),
        (lambda h, w: h != w, (3, 4), (4, 4)),
        (lambda h, w: h % 4 == 0, (4, 3), (5, 3)),
        (lambda h, w: int(w * 0.5) == 3, (5, 6), (5, 5)),
    ],
)
def test_shapes_that_would_take_another_branch_are_refused(test, taken, other):
    def function(x):
        return x + 1 if test(*x.shape) else x - 1

    shapes, runs = [{0: Dim.AUTO, 1: Dim.AUTO}], [(torch.ones(taken),)]
    graph = imported(function, torch.ones(8, 7), dynamic_shapes=shapes, runs=runs)
    with pytest.raises(tt.Error, match="traced only"):
        graph.output_shapes(other)


def test_equal_sizes_are_read_once():
    def function(x):
        y = (x.relu() * x.shape[0]).view(x.shape[0], -1, 2).transpose(1, 2).flatten(1)
        return y + torch.ones_like(y) + torch.arange(y.shape[0])[:, None]

    graph = imported(function, torch.randn(3, 4), dynamic_shapes=[{0: Dim("n", max=5)}])
    assert [op for op in ops(graph) if op.startswith("sym_")] == ["sym_size"]


def _put(x):
    y = x.clone()
    y[:, [0, -1], :, [1, 0]] = 5.0
    y[y > 1] = -1.0
    y[:, :, -1] = x[:, :, 0]
    return y


WEIGHT = torch.linspace(-1, 1, 72).view(2, 4, 3, 3)
# Functions of a tensor of [batch, 4, height, width], with the three dynamic.
RESIZED = {
    "flatten": lambda x: (x.flatten(2).transpose(1, 2).reshape(x.shape[0], -1), x.flatten()),
    "slices": lambda x: (x[:, :, 1:-1, ::2], x[..., x.shape[3] // 2 :], x[-1], x.narrow(2, -2, 2)),
    "pieces": lambda x: (*x.chunk(2, 1), *x.split([1, x.shape[2] - 1], 2), *x.unbind(1)),
    "joins": lambda x: (torch.cat([x, x[:, :, :1]], 2), torch.stack([x, x], -1), x.roll(1, 3)),
    "repeats": lambda x: (x.repeat(2, 1, 1, 2), x.repeat_interleave(2, 2), x[:, :1].expand_as(x)),
    "shuffle": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2) + 1, 2),
    "pads": lambda x: [
        F.pad(x, (1, 2, 0, 1), mode) for mode in ("constant", "reflect", "circular")
    ],
    "windows": lambda x: (F.conv2d(x, WEIGHT, stride=2), F.max_pool2d(x, 2), x.unfold(3, 2, 1)),
    "adaptive": lambda x: (F.adaptive_avg_pool2d(x, (2, 3)), F.adaptive_max_pool2d(x, 1)),
    "upsample": lambda x: (
        F.interpolate(x, scale_factor=1.5),
        F.interpolate(x, scale_factor=(2, 0.7), mode="bilinear"),
        F.interpolate(
            x, (x.shape[3], torch.sym_int(x.shape[2] * 0.5)), mode="bilinear", align_corners=True
        ),
    ),
    "norms": lambda x: (F.group_norm(x, 2), F.instance_norm(x), F.normalize(x, dim=2), x.std(3)),
    "reductions": lambda x: (x.mean((2, 3)), x.argmax(), x.logsumexp(2), (x > 0).all(0)),
    "attention": lambda x: F.scaled_dot_product_attention(
        x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True
    ),
    "einsum": lambda x: torch.einsum("bchw,bdhw->bcd", x, x),
    "triangles": lambda x: (x.tril(), x.triu(1), x.diagonal(1, 2, 3)),
    "indexing": lambda x: (x[:, [0, -1], :, [1, -1]], x[..., [-1], [-2]], _put(x)),
    "numbers": lambda x: (x * x.shape[3] ** -0.5, x / (x.shape[2] / 3), x + x.shape[2] % 3),
    "creation": lambda x: (x.new_full(x.shape[2:], x.shape[0]), torch.arange(1, x.shape[3], 2)),
    "activations": lambda x: (F.elu(x), F.softplus(x), F.mish(x), F.glu(x, 1)),
}


@pytest.mark.parametrize("name", RESIZED)
def test_no_dynamic_size_is_baked_in(name):
    shapes = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}]
    runs = [(torch.randn(shape),) for shape in ((2, 4, 6, 9), (1, 4, 9, 6))]
    imported(RESIZED[name], torch.randn(3, 4, 10, 11), dynamic_shapes=shapes, runs=runs)


def test_the_torch_backend_rejects_bad_data_and_stays_usable():
    x, good = torch.tensor([-(2**63), 7]), (torch.tensor([-1, 2]), torch.tensor([0, -1]))
    graph = tt.from_torch(lambda x, by, at: x.div(by, rounding_mode="trunc")[at], (x, *good))
    model = tt.compile(graph, "torch")
    for bad in ((good[0] * 0, good[1]), (good[0], good[1] + 2)):
        with pytest.raises(DataError):
            model(x, *bad)
    assert model(x, *good)[0].tolist() == [-(2**63), 3]

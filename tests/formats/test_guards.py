"""A shape runs only if it takes the path that was traced."""

import warnings

import pytest
import torch
from importing import as_module, assert_agrees, both_ways, imported, randn
from torch.export import Dim
from torch.nn import functional as F

import texeltwin as tt
from texeltwin.formats.case import Case, dumps
from texeltwin.reference import Options, UnsupportedError
from texeltwin.reference.formula import compute

AUTO = [{0: Dim.AUTO, 1: Dim.AUTO}]
NAMED = [{0: Dim("n", max=16)}]


def branch(test):
    return lambda x: x * 2 if test(*x.shape) else x * 3


@both_ways
@pytest.mark.parametrize(
    ("function", "taken", "other"),
    [
        (branch(lambda h, w: h % 4), (13, 7), (12, 7)),
        (branch(lambda h, w: h - w > 0), (8, 7), (4, 7)),
        (branch(lambda h, w: h / w > 1.5), (8, 5), (7, 7)),
        (branch(lambda h, w: h != 2 * w), (9, 7), (14, 7)),
        (branch(lambda h, w: h != 2), (3, 7), (2, 7)),
        (lambda x: x[: int(x.shape[0] ** 0.5)] * 1, (17, 5), (15, 7)),
        (lambda x: x.tensor_split(4)[1] * 1, (14, 5), (8, 7)),
        (lambda x: x[::4].squeeze(0).sum(0), (9, 5), (3, 7)),
    ],
)
def test_a_shape_that_takes_another_path_is_refused(function, taken, other, route):
    model = tt.compile(imported(route, function, (randn(18, 7),), AUTO), "reference")
    assert_agrees(model, function, randn(*taken))
    with pytest.raises(tt.Error):
        model(randn(*other))


def test_guards_hold_on_vulkan_in_a_saved_case_and_in_check(tmp_path):
    function, x = branch(lambda h, w: h % 4), randn(14, 7)
    graph = imported("from_torch", function, (x,), AUTO)
    (tmp_path / "a.case").write_bytes(dumps(Case(graph, Options(), ([x.numpy()],))))
    with tt.compile(tt.load(tmp_path / "a.case")) as model:
        assert_agrees(model, function, randn(5, 3))
        with pytest.raises(tt.Error, match=r"shape\[0\] % 4"):
            model(randn(12, 7))
    assert tt.check(graph, backend="reference").ok


@both_ways
def test_arithmetic_on_sizes_follows_python_for_every_sign(route):
    def function(x):
        h, w = x.shape
        numbers = (h - w) // 3, (h - w) % 3, h % -4, h // -2, torch.sym_int((h - w) / 2)
        return [x.long() + n for n in (*numbers, torch.sym_max(h - w, -1), (h - w) / 4)]

    model = tt.compile(imported(route, function, (randn(9, 9),), AUTO), "reference")
    for shape in ((9, 2), (2, 9), (3, 8), (5, 5)):
        assert_agrees(model, function, randn(*shape))


@pytest.mark.parametrize("dims", [NAMED, [{0: Dim.AUTO}]], ids=["named", "auto"])
@pytest.mark.parametrize(
    ("function", "size"),
    [
        (branch(lambda h, w: h > 1), 1),
        (lambda x: x.squeeze(0).sum(0), 1),
        (lambda x: x.clamp(max=50) if x.shape[0] == 1 else x * 1, 1),
        (lambda x: x * 2 if x.numel() else x.sum()[None], 0),
    ],
)
def test_a_special_case_for_size_0_or_1_is_refused(function, size, dims):
    model = tt.compile(imported("from_torch", function, (randn(4, 5),), dims), "reference")
    assert_agrees(model, function, randn(2, 5))
    with pytest.raises(tt.Error):
        model(randn(size, 5))


def test_a_mask_of_ones_does_not_hide_a_special_case():
    def function(x, mask):
        return x * 1 if x.shape[0] == 1 else x * mask

    graph = imported("from_torch", function, (randn(4), torch.ones(4).long()), NAMED * 2)
    with pytest.raises(tt.Error, match="traced only"):
        graph.output_shapes((1,), (1,))


def test_a_short_cut_that_gives_the_same_answer_is_let_through():
    def function(x):
        x = x.cumsum(0) if x.shape[0] > 1 else x
        return x.flip(1) * 2 if x.shape[1] > 1 else x * 2

    dims = [{0: Dim("n", max=9), 1: Dim("m", max=9)}]
    model = tt.compile(imported("from_torch", function, (randn(4, 5),), dims), "reference")
    for shape in ((1, 5), (4, 1), (1, 1), (0, 5)):
        assert_agrees(model, function, randn(*shape))


def of_program(dims):
    shapes = (tuple(dims),)
    return tt.from_torch(
        torch.export.export(as_module(F.relu), (randn(4, 5),), dynamic_shapes=shapes)
    )


def of_file(dims):
    return imported("pt2", F.relu, (randn(4, 5),), dims)


@pytest.mark.parametrize("graph_of", [of_program, of_file])
def test_with_no_module_to_ask_size_1_warns_if_declared_and_is_refused_if_not(graph_of):
    declared = tt.compile(graph_of(NAMED), "reference")
    with warnings.catch_warnings(action="error"):
        assert_agrees(declared, F.relu, randn(2, 5))
    with pytest.warns(UserWarning, match="does not record"):
        assert_agrees(declared, F.relu, randn(1, 5))
    with pytest.raises(tt.Error, match="does not record"):
        declared(randn(0, 5))
    with pytest.raises(tt.Error, match="does not record"):
        graph_of([{0: Dim.AUTO}]).output_shapes((1, 5))


def test_a_guard_that_cannot_be_evaluated_is_refused_at_import(tmp_path):
    function = as_module(branch(lambda h, w: h > w))
    program = torch.export.export(function, (randn(5, 4),), dynamic_shapes=(tuple(AUTO),))
    program._guards_code.append("L['inputs'][0].stride()[0] == 4")
    torch.export.save(program, tmp_path / "a.pt2")
    with pytest.raises(UnsupportedError, match="stride"):
        tt.load(tmp_path / "a.pt2")


@pytest.mark.parametrize("text", ["open('a', 'w')", "n.__class__", "9 ** 9 ** 9", "1 // 0", "n +"])
def test_a_formula_from_a_file_is_only_arithmetic(text):
    with pytest.raises(tt.Error):
        compute(text, {"n": 1})

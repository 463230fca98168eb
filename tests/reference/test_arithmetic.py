"""A declared arithmetic lets through what it says, and no more."""

import numpy as np
import pytest
from graphs import chain, conv_attrs
from numpy.lib.stride_tricks import sliding_window_view

import texeltwin as tt
from texeltwin.backends.reference import ReferenceBackend
from texeltwin.reference.interpreter import run_with_bounds


def normal(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


class Computes(ReferenceBackend):
    """Runs a graph of one node with a function of its operands."""

    def __init__(self, function, declared):
        self._function, self.arithmetic = function, tt.Arithmetic.parse(declared)

    def compile(self, graph, options):
        program, (node,) = super().compile(graph, options), graph.nodes

        def run(arguments):
            values = dict(zip((x.name for x in graph.inputs), arguments)) | graph.constants
            with np.errstate(all="ignore"):
                return [self._function(*(values[x] for x in node.needs))]

        program.run = run
        return program


def in_fp16(a, b):
    products = (a[:, :, None] * b).astype(np.float16)
    return np.add.accumulate(products, 1, np.float16)[:, -1].astype(a.dtype)


def in_tf32(a, b):
    a, b = ((x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in (a, b))
    return a @ b


def winograd_matrices(tile):
    """Toom-Cook's, for a kernel of 3, at the points that runtimes use and at infinity."""
    points = np.array([0, 1, -1, 2, -2, 0.5, -0.5][: tile + 1])

    def evaluating(terms):
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    scale = np.append([np.prod([p - q for q in points if q != p]) for p in points], 1)[:, None]
    matrices = (
        evaluating(tile).T,
        evaluating(3) / scale,
        np.linalg.inv(evaluating(tile + 2)).T * scale,
    )
    return [x.astype(np.float32) for x in matrices]


def in_winograd(x, weight, tile=6):
    a, g, b = winograd_matrices(tile)
    tiles = sliding_window_view(x, (tile + 2,) * 2, (2, 3))[:, :, ::tile, ::tile]
    product = np.einsum("ncyxij,ocij->noyxij", b @ tiles @ b.T, g @ weight @ g.T)
    y = (a @ product @ a.T).transpose(0, 1, 2, 4, 3, 5)
    return np.ascontiguousarray(y.reshape(*y.shape[:2], y.shape[2] * tile, -1))


def product(dtype="float32"):
    inputs = {"a": normal(4, 200, dtype=dtype), "b": normal(200, 5, dtype=dtype)}
    return chain(inputs, ("matmul", ["a", "b", None], {"alpha": 1.0})), *inputs.values()


def convolution(x, weight):
    return chain({"x": x, "w": weight}, ("convolution", ["x", "w", None], conv_attrs())), x, weight


def sigmoid(x):
    return (1 / (1 + np.exp(-x.astype(float)))).astype(x.dtype)


SIGMOID = chain({"x": normal(50)}, ("sigmoid", ["x"], {})), normal(50)
CONVOLUTION = convolution(normal(1, 2, 14, 14) ** 5, normal(3, 2, 3, 3))
LOOSE = [
    ("sums=fp16", product(), in_fp16),
    ("sums=storage", product("float16"), in_fp16),
    ("tf32", product(), in_tf32),
    ("winograd", CONVOLUTION, in_winograd),
    ("sigmoid=1e-3", SIGMOID, lambda x: sigmoid(x) * np.float32(1.0009)),
    ("absolute:sigmoid=1e-3", SIGMOID, lambda x: sigmoid(x) + np.float32(0.0009)),
]


@pytest.mark.parametrize(("declared", "case", "function"), LOOSE, ids=[x[0] for x in LOOSE])
def test_a_looser_arithmetic_passes_only_when_it_is_declared(declared, case, function):
    assert tt.assert_agrees(*case, backend=Computes(function, declared)).elements
    with pytest.raises(tt.Mismatch):
        tt.assert_agrees(*case, backend=Computes(function, "tanh=0.5"))


@pytest.mark.parametrize(
    ("declared", "case", "function"),
    [
        ("sums=storage", product(), in_fp16),
        ("sums=fp16", product(), lambda a, b: in_fp16(a[:, 1:], b[1:])),
        ("tf32", product(), lambda a, b: in_tf32(a[:, 1:], b[1:])),
        ("winograd", CONVOLUTION, lambda x, w: in_winograd(x, w[..., ::-1])),
        ("sigmoid=1e-3", SIGMOID, lambda x: sigmoid(x) * np.float32(1.0011)),
        ("sigmoid=1e-3", SIGMOID, lambda x: sigmoid(x) + np.float32(0.0009)),
    ],
)
def test_a_fault_beyond_the_declared_arithmetic_is_still_found(declared, case, function):
    with pytest.raises(tt.Mismatch):
        tt.assert_agrees(*case, backend=Computes(function, declared))


@pytest.mark.parametrize("tile", [2, 4, 6])
@pytest.mark.parametrize("power", [0, 1, 9])
def test_winograd_uses_under_a_quarter_of_its_bound(tile, power):
    x, weight = (np.sign(v) * abs(v) ** power for v in (normal(1, 1, 62, 62), normal(64, 1, 3, 3)))
    graph, *inputs = convolution(x, weight)
    step = tt.Arithmetic(winograd=True).estimate
    (true,), _ = run_with_bounds(graph, inputs, {}, step=step)
    assert true._replace(error=true.error / 4).accepts(in_winograd(x, weight, tile)).all()


def test_an_arithmetic_is_read_as_users_type_it():
    typed = tt.Arithmetic.parse(" Sums = FP16, tf32;sigmoid=1E-3  absolute: gelu=.5,")
    assert typed == tt.Arithmetic("fp16", True, False, {"sigmoid": 1e-3}, {"gelu": 0.5})
    assert tt.Arithmetic.parse(str(typed)) == typed


@pytest.mark.parametrize("text", ["fp16", "sums=fp8", "sigmod=1", "exp=nan", "exp=-1", "a:exp=1"])
def test_an_arithmetic_that_makes_no_sense_is_refused(text):
    with pytest.raises(tt.Error):
        tt.Arithmetic.parse(text)

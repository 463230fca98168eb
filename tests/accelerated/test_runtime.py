"""The compute graph as users meet it: bad input, resize, state, memory, caches and closing."""

import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from graphs import assert_right, chain, conv_attrs, whole
from hypothesis import given
from hypothesis import strategies as st

import texeltwin as tt
from texeltwin.accelerated.kernels import cache
from texeltwin.accelerated.lowering.registry import LOWERINGS
from texeltwin.accelerated.runtime.backend import VulkanBackend
from texeltwin.accelerated.vulkan import commands
from texeltwin.accelerated.vulkan.memory import Use
from texeltwin.accelerated.vulkan.offsets import arrange
from texeltwin.formats.case import Case
from texeltwin.fuzz.judge import judge
from texeltwin.reference import Dim, Graph, Input, IntInput, Node, Options, State, Sym
from texeltwin.reference.errors import DataError, ValidationError
from texeltwin.reference.layout import STORAGES
from texeltwin.shaders import BUILT_IN

TWINS = pytest.mark.parametrize("backend", ["reference", "vulkan"])
ROWS = Dim(1, 8, "rows")
ADD = Graph(
    (Input("left", "float32", (ROWS, 3)), Input("right", "float32", (ROWS, 3))),
    (Node("add", ("left", "right"), "sum"),),
    ("sum",),
)


def conv_net():
    constants = {"w": whole(6, 5, 3, 3), "scale": whole(6) + 0.5, "one": np.ones(6, "float32")}
    graph = chain(
        {},
        ("convolution", ["x", "w", None], conv_attrs(padding=(1, 1))),
        ("batch_norm", ["y0", "scale", "one", "scale", "one"], {"eps": 1e-5}),
        ("clamp", ["y1", 0.0, 6.0], {}),
        ("softmax", ["y2"], {"dim": 3}),
        constants=constants,
    )
    return replace(graph, inputs=(Input("x", "float32", (Dim(1, 3), 5, Dim(1, 20), Dim(1, 20))),))


@TWINS
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((whole(2, 3),), r"2 inputs \(left, right\)"),
        ((whole(2, 3), whole(6)), "'right' must have rank 2"),
        ((whole(2, 3, dtype="float64"), whole(2, 3)), "'left' must be float32, but is float64"),
        ((whole(9, 3), whole(9, 3)), "'left' has shape .* bound of 8"),
        ((whole(2, 3), whole(2, 4)), "'right' has shape .* must be 3"),
        ((whole(2, 3), whole(1, 3)), "'right' .* to match dim 0 of 'left'"),
        ((whole(2, 3), "text"), "'right' must be an array"),
    ],
)
def test_bad_input_is_named_and_the_model_stays_usable(backend, inputs, message):
    with tt.compile(ADD, backend) as model:
        with pytest.raises(tt.Error, match=message):
            model(*inputs)
        np.testing.assert_array_equal(model(whole(2, 3), whole(2, 3))[0], 2 * whole(2, 3))


@TWINS
def test_any_memory_order_in_and_owned_arrays_out(backend):
    x = whole(3, 4).T
    with tt.compile(replace(ADD, outputs=("sum", "left")), backend) as model:
        first = model(x, x[::-1].astype(">f4"))
        model(0 * x, 0 * x)
    np.testing.assert_array_equal(first[0], x + x[::-1])
    np.testing.assert_array_equal(first[1], x)
    assert not np.shares_memory(first[1], x)
    with pytest.raises(tt.Error, match="closed"):
        model(x, x)


@pytest.mark.parametrize(
    "options",
    [
        {"storage": "image"},
        {"packed_dim": 3},
        {"precision": "fp8"},
        {"backend": "metal"},
        {"device": "abacus"},
    ],
)
def test_bad_options(options):
    with pytest.raises(tt.Error, match=str(*options.values())):
        tt.compile(ADD, **options)


@TWINS
def test_bad_data_does_not_advance_the_state(backend):
    graph = Graph(
        (Input("i", "int64", (2,)),),
        (
            Node("add", ("count", 1), "more"),
            Node("index_select", ("more", "i"), "picked", {"dim": 0, "wrap": True}),
        ),
        ("picked",),
        states=(State("count", np.array([0, 10, 20], "int32"), "more"),),
    )
    with tt.compile(graph, backend) as model:
        assert model(np.array([0, -1]))[0].tolist() == [1, 21]
        with pytest.raises(DataError, match=r"index_select .* out of range"):
            model(np.array([0, 2**32]))
        assert model(np.array([0, 1]))[0].tolist() == [2, 12]
        model.reset()
        assert model(np.array([0, 1]))[0].tolist() == [1, 11]


def test_states_can_trade_places(vulkan):
    states = (State("a", whole(5), "b"), State("b", whole(5, seed=1), "a"))
    assert_right(vulkan, Graph((), (), ("a",), states=states), [], [], None, [])


def test_new_shapes_compile_nothing_and_old_ones_record_nothing(vulkan):
    graph = conv_net()
    with (
        closing(vulkan.compile(graph, Options())) as program,
        tt.compile(graph, "reference") as reference,
    ):
        compiled, recordings = vulkan.pipelines.created, {}
        for shape in [(1, 5, 7, 9), (3, 5, 20, 20), (2, 5, 1, 4), (1, 5, 7, 9)]:
            x = whole(*shape)
            np.testing.assert_allclose(program.run([x])[0], reference(x)[0], atol=1e-5)
            assert recordings.setdefault(shape, program.commands()) is program.commands()
        assert vulkan.pipelines.created == compiled
        shaders = [timing.shader for timing in program.profile([x]) if timing.duration > 0]
    assert shaders == ["copy.comp", "conv_tiled.comp (clamp)", "softmax.comp", "copy.comp"]


def test_a_shape_from_long_ago_can_be_run_and_observed(vulkan):
    graph, first = conv_net(), whole(2, 5, 7, 9)
    with closing(vulkan.compile(graph, Options())) as program:
        (want,) = program.run([first])
        before = [x.layout.unpack(x.memory).tobytes() for x in program.observe([first])]
        for size in range(1, 21):
            program.run([whole(1, 5, size, 3)])
        np.testing.assert_array_equal(program.run([first])[0], want)
        assert [x.layout.unpack(x.memory).tobytes() for x in program.observe([first])] == before
        np.testing.assert_array_equal(program.run([first])[0], want)


def test_a_tensor_may_outgrow_its_size_at_the_bounds(vulkan):
    tail = Node("slice", ("x",), "tail", {"dim": 1, "start": Sym("n"), "end": None, "step": 1})
    graph = Graph(
        (Input("x", "float32", (2, 40)), IntInput("n", 0, 39)),
        (tail, Node("neg", ("tail",), "y")),
        ("y",),
    )
    for storage in ("buffer", "texture_3d"):
        assert_right(
            vulkan,
            graph,
            *([whole(2, 40), n] for n in (38, 3, 39, 0, 3)),
            storage=storage,
            specialized=(),
        )


@pytest.mark.parametrize("storage", ["buffer", "texture_2d", "texture_3d"])
@pytest.mark.parametrize("packed_dim", range(3))
def test_overrides_reach_the_tensors(vulkan, storage, packed_dim):
    x = whole(5, 6)
    graph = chain(
        {"x": x}, ("matmul", ["x", "w", None], {"alpha": 1}), constants={"w": whole(6, 7)}
    )
    with closing(vulkan.compile(graph, Options(storage, packed_dim, specialized=()))) as program:
        layouts = [seen.layout for seen in (*program.prepacked(), *program.observe([x]))]
    assert [(layout.storage, layout.packed_dim) for layout in layouts] == [
        (storage, packed_dim)
    ] * 3


def test_views_dispatch_nothing(vulkan):
    x = whole(4, 6, 5)
    steps = [
        ("permute", ["x"], {"dims": (2, 0, 1)}),
        ("slice", ["y0"], {"dim": 0, "start": 1, "end": 4, "step": 2}),
        ("reshape", ["y1"], {"shape": (2, 2, 2, 6)}),
        ("flip", ["y2"], {"dims": (3,)}),
    ]
    for storage in ("buffer", "texture_3d"):
        verdict = assert_right(
            vulkan, chain({"x": x}, *steps), [x], storage=storage, specialized=()
        )
        assert verdict.tally.coverage.shaders["copy.comp"] == 1


def test_a_long_chain_reuses_its_memory(vulkan):
    x = whole(1024)
    graph = chain({"x": x}, *(("neg", [f"y{i - 1}" if i else "x"], {}) for i in range(30)))
    with closing(vulkan.compile(graph, Options(specialized=()))) as program:
        np.testing.assert_array_equal(program.run([x])[0], x)
        assert program.memory.heaps[Use.DEVICE].nbytes == 2 * x.nbytes


@given(
    st.lists(
        st.tuples(
            st.integers(1, 2000), st.sampled_from([256, 1024]), st.integers(0, 6), st.integers(0, 4)
        )
    )
)
def test_blocks_that_live_together_never_overlap(blocks):
    offsets = arrange(
        [x[:2] for x in blocks], [(first, first + length) for *_, first, length in blocks]
    )
    assert all(offset % x[1] == 0 for offset, x in zip(offsets, blocks))
    for step in range(11):
        live = sorted(
            (at, at + size)
            for at, (size, _, first, n) in zip(offsets, blocks)
            if first <= step <= first + n
        )
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(live))


def test_a_dropped_barrier_is_seen_by_the_layer_and_by_the_judge(vulkan, monkeypatch):
    x = whole(9)
    graph, options = (
        chain({"x": x}, ("neg", ["x"], {}), ("abs", ["y0"], {})),
        Options(specialized=()),
    )
    monkeypatch.setattr(commands, "_overlap", lambda *_: False)
    with (
        closing(vulkan.compile(graph, options)) as program,
        pytest.raises(ValidationError, match="HAZARD"),
    ):
        program.run([x])
    with closing(VulkanBackend()) as unchecked:
        assert judge(Case(graph, options, ([x],)), unchecked).finding


def test_closing_releases_everything():
    """The layer reports each object that outlives its device, and `close` raises with that."""
    backend, x = VulkanBackend(validate=True), whole(1, 5, 4, 4)
    closed, left_open = (
        backend.compile(conv_net(), Options("texture_3d", specialized=())) for _ in range(2)
    )
    for program in (closed, left_open):
        assert program.run([x])[0].shape == (1, 6, 4, 4)
    closed.close()
    assert not closed.memory.heaps
    backend.close()
    assert not left_open.memory.heaps


def test_two_threads_each_use_a_model():
    def work(seed):
        with tt.compile(ADD) as model:
            inputs = [whole(1 + i % 8, 3, seed=seed + i) for i in range(200)]
            return all((model(x, x)[0] == 2 * x).all() for x in inputs)

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(work, [0, 1000]))


def test_the_disk_cache_is_shared_and_rebuilt_when_damaged(tmp_path):
    script = (
        "import sys, numpy as np, texeltwin as tt, test_runtime as t\n"
        "from texeltwin.accelerated.kernels import glslang as g\n"
        "if sys.argv[1:]: g.compile_glsl = None\n"
        "x = np.ones((2, 3), 'float32'); assert tt.compile(t.ADD)(x, x)[0].sum() == 12"
    )
    environment = os.environ | {
        cache.FOLDER_SETTING: str(tmp_path),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }

    def run(*flags):
        return subprocess.run(
            [sys.executable, "-c", script, *flags], env=environment, capture_output=True
        ).returncode

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: run(), range(2))) == [0, 0]
    assert run("without a compiler") == 0
    for entry in tmp_path.glob("*/*"):
        entry.write_bytes(entry.read_bytes()[:-5])
    assert run("without a compiler") != 0
    assert run() == 0


@TWINS
def test_forced_fp16_keeps_the_callers_dtypes_and_finite_masks(backend):
    x = np.array([0, 1, 0.1], "float32")
    graph = chain(
        {"x": x},
        ("mul", ["x", "mask"], {}),
        constants={"mask": np.array([-1e9, -1e9, 1], "float32")},
    )
    (got,) = tt.compile(graph, backend, precision="fp16")(x)
    np.testing.assert_array_equal(
        got, np.array([0, -65504, np.float16(0.1)], "float32"), strict=True
    )


def test_an_edited_shader_takes_effect_in_the_same_process(tmp_path):
    x, text = whole(5), (BUILT_IN / "float_math.glsl").read_text()
    graph = chain({"x": x}, ("neg", ["x"], {}))
    for factor in (2, 3):
        (tmp_path / "float_math.glsl").write_text(
            text.replace("return -x;", f"return {factor} * x;")
        )
        np.testing.assert_array_equal(tt.compile(graph, shaders=tmp_path)(x)[0], factor * x)


def test_a_model_inherited_through_a_fork_is_refused(monkeypatch):
    with tt.compile(ADD) as model, monkeypatch.context() as child:
        child.setattr(os, "getpid", lambda: -1)
        with pytest.raises(tt.Error, match="fork"):
            model(whole(1, 3), whole(1, 3))


def test_a_read_outside_a_tensor_is_found_though_its_value_is_dropped(tmp_path):
    source = (BUILT_IN / "product.glsl").read_text()
    (tmp_path / "product.glsl").write_text(source.replace("min(row, rows - 1)", "row"))
    x = whole(67, 5)
    graph = chain({"x": x}, ("matmul", ["x", "w", None], {"alpha": 1}), constants={"w": x.T})
    with closing(VulkanBackend(shaders=tmp_path)) as backend:
        finding = judge(Case(graph, Options(poison=True), ([x],)), backend).finding
    assert (finding.kind, finding.op) == ("stray read", "matmul")


def test_a_repeated_block_is_lowered_once_for_a_new_shape(vulkan, monkeypatch):
    weights = {f"w{i}": whole(4, 4, seed=i) for i in range(3)}
    steps = [("matmul", [x, w, None], {"alpha": 1}) for x, w in zip(["x", "y0", "y1"], weights)]
    graph = replace(
        chain({}, *steps, constants=weights), inputs=(Input("x", "float32", (ROWS, 4)),)
    )
    lowered, real = [], LOWERINGS["matmul"]
    counted = real._replace(
        lower=lambda ctx, **attrs: lowered.append(ctx) or real.lower(ctx, **attrs)
    )
    with tt.compile(graph) as model:
        monkeypatch.setitem(LOWERINGS, "matmul", counted)
        (got,) = model(x := whole(5, 4))
    np.testing.assert_array_equal(got, np.linalg.multi_dot([x, *weights.values()]))
    assert len(lowered) == 1


@pytest.mark.parametrize("storage", STORAGES)
def test_blocks_that_are_alike_at_some_shapes_only(vulkan, storage):
    """They part in their operands' sizes, in whether a reshape copies, and in being empty."""
    inputs = tuple(Input(name, "float32", (Dim(0, 6), Dim(1, 5))) for name in "ab")
    nodes = [
        node
        for x in "ab"
        for node in (
            Node("permute", (x,), f"{x}1", {"dims": (1, 0)}),
            Node("reshape", (f"{x}1",), f"{x}2", {"shape": (-1,)}),
            Node("neg", (f"{x}2",), f"{x}3"),
        )
    ]
    graph = Graph(inputs, tuple(nodes), ("a3", "b3"))
    sizes = [(6, 5), (1, 4), (0, 2), (3, 5)]
    pairs = [*zip(sizes, sizes), *itertools.permutations(sizes, 2)]
    runs = [[whole(*a), whole(*b, seed=1)] for a, b in pairs]
    assert_right(vulkan, graph, *runs, storage=storage)


@pytest.mark.parametrize("storage", ["buffer", "texture_3d"])
def test_narrowing_rounds_to_the_nearest_even_at_every_tie(storage):
    halves = np.arange(0x7C00, dtype="uint16").view("float16").astype("float32")
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    x = np.stack([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), 1e30 * ties])
    x = np.stack([x, -x]).reshape(10, 31, 1024)
    graph = chain({"x": x}, ("cast", ["x"], {"dtype": "float16"}))
    with tt.compile(graph, storage=storage, packed_dim=0) as model, np.errstate(over="ignore"):
        assert model(x)[0].tobytes() == x.astype("float16").tobytes()


def test_a_long_product_compiles_nothing_for_a_new_depth(vulkan):
    depth = Dim(4, 2048, "depth", scale=4)
    inputs = (Input("a", "float32", (112, depth)), Input("b", "float32", (depth, 256)))
    graph = Graph(inputs, (Node("matmul", ("a", "b", None), "y", {"alpha": 1}),), ("y",))
    with closing(vulkan.compile(graph, Options())) as program:
        compiled, a, b = vulkan.pipelines.created, whole(112, 40), whole(40, 256)
        np.testing.assert_array_equal(program.run([a, b])[0], a @ b)
        assert vulkan.pipelines.created == compiled

"""Written programs, read back. test_write_executorch.py gives them to ExecuTorch itself."""

from dataclasses import replace

import numpy as np
import pytest
from model_files import SAMPLES, WRITABLE, load_bytes, program, sample, written

import texeltwin as tt
from texeltwin.formats.executorch.write import is_delegated, to_pte
from texeltwin.reference import Graph, Input, Node, Placement, UnsupportedError
from texeltwin.reference.graph import Sym
from texeltwin.reference.inputs import Dim, IntInput


@pytest.mark.parametrize(("delegate", "op"), [(x, op) for x in WRITABLE for op in WRITABLE[x]])
def test_generated_graphs_round_trip(delegate, op, tmp_path):
    graph, runs, data = next(written(delegate, op))
    assert op in {node.op for node in graph.nodes}
    with program(load_bytes(tmp_path, data)) as compiled:
        for arguments, expected in runs:
            outputs = compiled.run([np.int32([x]) if type(x) is int else x for x in arguments])
            assert [x.dtype for x in outputs] == [graph.bounds[x].dtype for x in graph.outputs]
            assert [x.shape for x in outputs] == [x.value.shape for x in expected]
            assert all(want.accepts(got).all() for got, want in zip(outputs, expected))


@pytest.mark.parametrize(("delegate", "least"), [("vulkan", 90), ("xnnpack", 40)])
def test_the_samples_round_trip(delegate, least, tmp_path):
    count = 0
    for case in SAMPLES:
        try:
            data = to_pte(tt.load(case.path), delegate)
        except UnsupportedError:
            continue
        count += 1
        with program(load_bytes(tmp_path, data)) as compiled:
            case.assert_answers(compiled.run)
    assert count >= least


@pytest.mark.parametrize(
    "name", ["vulkan-norms", "vulkan-resnet_tiny", "vulkan-dynamic_symint_view"]
)
def test_layouts_and_ops_survive(name, tmp_path):
    def summary(graph):
        return [(node.op, graph.placements.get(node.output)) for node in graph.nodes]

    graph = tt.load(sample(f"{name}.pte").path)
    again = summary(load_bytes(tmp_path, to_pte(graph, "vulkan")))
    placed = [x for x in summary(graph) if x[1] and x[0] != "clone"]
    assert placed
    # In order, among the nodes that had no tag and now have the default.
    rest = iter(again)
    assert all(x in rest for x in placed)


def graph_of(*ops, dtype="float32"):
    nodes = tuple(Node(op, ("x",), op) for op in ops)
    return Graph((Input("x", dtype, (2, 3)),), nodes, ops)


@pytest.mark.parametrize("delegate", WRITABLE)
def test_an_output_may_be_an_input_or_a_repeat(delegate, tmp_path):
    graph, x = replace(graph_of("neg"), outputs=("x", "neg", "neg")), np.ones((2, 3), "f4")
    with program(load_bytes(tmp_path, to_pte(graph, delegate))) as compiled:
        np.testing.assert_array_equal(compiled.run([x]), [x, -x, -x])


@pytest.mark.parametrize(
    ("delegate", "graph", "message"),
    [
        ("vulkan", graph_of("atan", "neg", "erf"), "atan: .*\n  erf: "),
        ("xnnpack", graph_of("atan", "neg", "erf"), "atan: .*\n  erf: "),
        ("vulkan", graph_of("neg", dtype="int16"), "int16"),
        ("xnnpack", graph_of("neg", dtype="int32"), "int32"),
        (
            "vulkan",
            replace(graph_of("neg"), placements={"x": Placement("texture_3d", 0, (1, 0, 2, 2))}),
            "axis map",
        ),
        ("vulkan", tt.load(sample("vulkan-mutable_buffer.pte").path), "without state"),
    ],
)
def test_what_a_format_cannot_express_is_refused(delegate, graph, message):
    with pytest.raises(UnsupportedError, match=message):
        to_pte(graph, delegate)


def node(op, *inputs, **attrs):
    return Node(op, inputs, op, attrs)


def graph_on(nodes, dtype="float32", **shapes):
    """Names that start with w are constants."""
    inputs = tuple(Input(k, dtype, x) for k, x in shapes.items() if k[0] != "w")
    constants = {k: np.ones(x, dtype) for k, x in shapes.items() if k[0] == "w"}
    return Graph(inputs, tuple(nodes), (nodes[-1].output,), constants)


def convolution(x, weight):
    window = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1), "output_padding": (0, 0)}
    return node("convolution", x, weight, None, transposed=False, groups=1, **window)


@pytest.mark.parametrize(
    ("delegate", "graph"),
    [
        ("vulkan", graph_on([convolution("x", "w")], x=(2, 1, 3, 3), w=(1, 1, 1, 1))),
        ("vulkan", graph_on([node("neg", "x")], "int32", x=(2,))),
        ("vulkan", graph_on([node("add", "x", "x")], "int64", x=(2,))),
        ("vulkan", graph_on([node("neg", "x")], x=(1, 1, 1, 1, 2))),
        ("vulkan", graph_on([node("tan", "x")], x=(2,))),
        ("vulkan", graph_on([node("sum", "x", dims=(0,), keepdim=False)], x=(2, 2))),
        ("vulkan", graph_on([node("flip", "x", dims=(0,))], x=(Dim(1, 4),))),
        ("xnnpack", graph_on([node("softmax", "x", dim=0)], x=(2, 2))),
        ("xnnpack", graph_on([node("gelu", "x")], "float16", x=(2,))),
        ("xnnpack", graph_on([node("clone", "x"), node("neg", "clone")], x=(2,))),
        ("xnnpack", replace(graph_of("neg"), outputs=("neg", "neg"))),
    ],
)
def test_what_the_partitioner_would_keep_back_is_written_only_if_asked(delegate, graph):
    assert to_pte(graph, delegate)
    assert not is_delegated(delegate, graph)


def test_tags_follow_the_calls_that_need_them(tmp_path):
    nodes = [node("neg", "x"), convolution("neg", "w"), node("cast", "convolution", dtype="int32")]
    graph = graph_on(nodes, x=(1, 2, 3, 3), w=(2, 2, 1, 1))
    loaded = load_bytes(tmp_path, to_pte(graph, "vulkan", as_exporter=True))
    image, buffer = Placement("texture_3d", 2), Placement("buffer", 0)
    assert [(x.op, loaded.placements[x.output]) for x in loaded.nodes] == [
        ("neg", image),
        ("convolution", image),
        ("clone", buffer),
        ("cast", buffer),
    ]


def test_an_integer_input_is_written_as_a_tensor(tmp_path):
    inputs = (Input("x", "float32", (4,)), IntInput("n", 0, 3))
    graph = Graph(inputs, (node("select", "x", dim=0, index=Sym("n")),), ("select",))
    with tt.compile(load_bytes(tmp_path, to_pte(graph, "vulkan")), "reference") as model:
        assert model(np.float32([5, 6, 7, 8]), np.int32([2]))[0] == 7

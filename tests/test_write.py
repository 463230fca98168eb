"""Written programs, read back. test_write_executorch.py gives them to ExecuTorch itself."""

from dataclasses import replace

import numpy as np
import pytest
from model_files import SAMPLES, WRITABLE, load_bytes, program, sample, written

import texeltwin as tt
from texeltwin.formats.executorch.write import to_pte
from texeltwin.reference import Graph, Input, Node, Placement, UnsupportedError


@pytest.mark.parametrize(("delegate", "op"), [(x, op) for x in WRITABLE for op in WRITABLE[x]])
def test_generated_graphs_round_trip(delegate, op, tmp_path):
    graph, runs, data = next(written(delegate, op))
    assert op in {node.op for node in graph.nodes}
    with program(load_bytes(tmp_path, data)) as compiled:
        for arguments, expected in runs:
            outputs = compiled.run(arguments)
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

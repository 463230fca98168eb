"""Judges each node of a black box, by asking it for every intermediate as one more output."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from texeltwin.fuzz.judge.comparison import Comparer, require_form
from texeltwin.fuzz.judge.under_test import Build, ProgramUnderTest
from texeltwin.reference.dtypes import Array
from texeltwin.reference.estimate import FORMATS, Estimate, finite_size, unjudged_where
from texeltwin.reference.graph import Graph, Metas, Node
from texeltwin.reference.interpreter import Estimates, Values, run_with_bounds
from texeltwin.reference.protocol import Arguments, Options


def with_intermediates(graph: Graph) -> Graph:
    """The graph with each intermediate as a further output, but for views of weights.

    A file can show only the results of its own calls.
    """
    weights, shown = set(graph.constants), dict.fromkeys(graph.outputs)
    for node in graph.tensor_nodes:
        if node.definition.moves and weights.issuperset(node.needs):
            weights.add(node.output)
        elif not graph.file or node.output in graph.file.intermediates:
            shown.setdefault(node.output)
    further = list(shown)[len(set(graph.outputs)) :]
    return replace(graph, outputs=(*graph.outputs, *further)).with_file(graph.file)


def _calls(graph: Graph) -> dict[str, list[Node]]:
    """By origin, the nodes that do the arithmetic of each call in the graph's file."""
    calls: dict[str, list[Node]] = {}
    for node in graph.tensor_nodes if graph.file else ():
        calls.setdefault(node.origin, []).extend([] if node.definition.moves else [node])
    return calls


def _as_read(got: Array, expected: Estimate, dtype: str) -> Estimate:
    """The value that later nodes read. A fused one may have had it before it was rounded."""
    stored = Estimate.exact(got)
    if dtype not in FORMATS:
        return stored
    ulp, tiny, _ = FORMATS[dtype]
    size = finite_size(got)
    rounding = np.minimum(ulp * size + tiny * (size < tiny), 2 * expected.error)
    may_have_overflowed = np.isinf(got) & (expected.error == np.inf)
    return Estimate(stored.value, unjudged_where(may_have_overflowed, rounding + stored.error))


def judge_intermediates(
    graph: Graph,
    options: Options,
    steps: Sequence[Arguments | None],
    build: Build,
    comparer: Comparer,
) -> Iterator[list[Array]]:
    """Give the graph's own outputs for each run, once all the nodes of that run have passed."""
    extended, state = with_intermediates(graph), Estimates()
    shown, calls = dict[str, Array](), _calls(graph)

    def judge_node(node: Node, metas: Metas, values: Values[Estimate]) -> Estimate:
        expected = comparer.arithmetic.estimate(node, metas, values)
        if node.output not in shown:
            return expected
        got = shown.pop(node.output)
        comparer.judge_node(
            node,
            metas,
            values,
            got,
            expected,
            call=calls.get(node.origin) or ([node] if graph.file else []),
        )
        return _as_read(got, expected, metas[node.output].dtype)

    with ProgramUnderTest(build, extended, options) as program:
        for arguments in steps:
            if arguments is None:
                program.reset()
                state = {}
                continue
            metas, outputs = graph.infer(arguments), program.run(arguments, may_alias=True)
            require_form(outputs, extended, metas, comparer.blame)
            shown.update(zip(extended.outputs, outputs))
            state = run_with_bounds(graph, arguments, state, metas, judge_node)[1]
            yield outputs[: len(graph.outputs)]

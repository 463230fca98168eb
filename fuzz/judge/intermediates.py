"""Judges each node of a black box, by asking it for every intermediate as one more output."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from texeltwin.fuzz.judge.comparison import Comparer, require_form
from texeltwin.fuzz.judge.subject import Build, Subject
from texeltwin.reference.dtypes import Array
from texeltwin.reference.estimate import FORMATS, Estimate, finite_size, unjudged_where
from texeltwin.reference.graph import Graph, Metas, Node
from texeltwin.reference.interpreter import Values, estimate, start_of, walk
from texeltwin.reference.ops import OPS
from texeltwin.reference.protocol import Arguments, Options


def opened(graph: Graph) -> Graph:
    """Its own outputs come first. Views of weights are left out, since they can be large."""
    weights, shown = set(graph.constants), dict.fromkeys(graph.outputs)
    for node in (x for x in graph.nodes if x.op in OPS):
        if OPS[node.op].moves and weights.issuperset(node.needs):
            weights.add(node.output)
        else:
            shown.setdefault(node.output)
    return replace(graph, outputs=(*graph.outputs, *list(shown)[len(set(graph.outputs)) :]))


def _as_read(got: Array, expected: Estimate, dtype: str) -> Estimate:
    """A fused reader may have had the value from before it was rounded for the output."""
    stored = Estimate.exact(got)
    if dtype not in FORMATS:
        return stored
    ulp, tiny, _ = FORMATS[dtype]
    size = finite_size(got)
    rounding = np.minimum(ulp * size + tiny * (size < tiny), 2 * expected.error)
    may_have_overflowed = np.isinf(got) & (expected.error == np.inf)
    return Estimate(stored.value, unjudged_where(may_have_overflowed, rounding + stored.error))


def judge_opened(
    graph: Graph,
    options: Options,
    steps: Sequence[Arguments | None],
    build: Build,
    comparer: Comparer,
) -> Iterator[list[Array]]:
    """Gives the graph's own outputs for each run, once all the nodes of that run have passed."""
    wide, state = opened(graph), start_of(graph)
    shown: dict[str, Array] = {}

    def judge_node(node: Node, metas: Metas, values: Values[Estimate]) -> Estimate:
        expected = estimate(node, metas, values)
        if node.output not in shown:
            return expected
        got = shown.pop(node.output)
        comparer.result(node, metas, values, got, expected)
        return _as_read(got, expected, metas[node.output].dtype)

    with Subject(build, wide, options) as subject:
        for arguments in steps:
            if arguments is None:
                subject.reset()
                state = start_of(graph)
                continue
            metas, outputs = graph.infer(arguments), subject.run(arguments, may_alias=True)
            require_form(outputs, wide, metas, comparer.blame)
            shown.update(zip(wide.outputs, outputs))
            outputs = outputs[: len(graph.outputs)]
            values = Values(graph, arguments, Estimate.exact)
            values.update(state)
            state = walk(graph, metas, values, judge_node)[1]
            yield outputs

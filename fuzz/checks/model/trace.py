"""The reference's run of a model, a node at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from texeltwin.reference.dtypes import Array
from texeltwin.reference.graph import Graph, Metas, Node
from texeltwin.reference.interpreter import Values, evaluate
from texeltwin.reference.ops import INTEGER_OPS
from texeltwin.reference.protocol import Arguments


class TracedNode(NamedTuple):
    """Just after a node ran. `values` holds only what is alive, and changes with the next one."""

    step: int
    node: Node
    metas: Metas
    values: Values[Array]


class Run(NamedTuple):
    """One step. Once `nodes` is used up, `values` holds the outputs and the next state."""

    nodes: Iterator[TracedNode]
    values: Values[Array]


def _nodes(graph: Graph, step: int, metas: Metas, values: Values[Array]) -> Iterator[TracedNode]:
    for node, dying in zip(graph.nodes, graph.last_uses):
        if node.op not in INTEGER_OPS:
            values[node.output] = evaluate(node, metas, values)
            yield TracedNode(step, node, metas, values)
        for name in dying:
            values.pop(name, None)


def traced_runs(graph: Graph, steps: Sequence[Arguments]) -> Iterator[Run]:
    """Use up each run's nodes before taking the next, which starts from its state."""
    state: dict[str, Array] = {}
    for step, arguments in enumerate(steps):
        values: Values[Array] = Values(graph, arguments, np.asarray, state)
        yield Run(_nodes(graph, step, graph.infer(arguments), values), values)
        state = {x.name: values[x.next] for x in graph.states}


def trace(graph: Graph, steps: Sequence[Arguments]) -> Iterator[TracedNode]:
    return (node for run in traced_runs(graph, steps) for node in run.nodes)

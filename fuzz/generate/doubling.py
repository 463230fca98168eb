"""Puts two copies of a graph in one case, since a backend may share work between equal blocks."""

from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np

from texeltwin.formats.case import Case
from texeltwin.reference.graph import Graph, Node, State, Sym


def _other(value: Any) -> Any:
    """A name, attribute or argument of the second copy. Its data are the first's, in reverse."""
    if isinstance(value, np.ndarray):
        return np.flip(value).copy() if value.ndim else value
    if isinstance(value, Sym):
        return Sym(_other(value.name))
    if isinstance(value, tuple):
        return tuple(map(_other, value))
    return f"{value}b" if isinstance(value, str) else value


def _node(node: Node) -> Node:
    attrs = {name: x if isinstance(x, str) else _other(x) for name, x in node.attrs.items()}
    return Node(node.op, _other(node.inputs), _other(node.output), attrs)


def _both(named: Any) -> dict[str, Any]:
    return {**named, **{_other(name): _other(x) for name, x in named.items()}}


def doubled(case: Case, lag: int) -> Case:
    """The case with a second copy, which is `lag` runs behind so that their sizes can differ."""
    graph, options = case.graph, case.options
    runs = deque(step for step in case.steps if step is not None)
    runs.rotate(lag)
    twice = Graph(
        (*graph.inputs, *(replace(x, name=_other(x.name)) for x in graph.inputs)),
        (*graph.nodes, *map(_node, graph.nodes)),
        graph.outputs + _other(graph.outputs),
        _both(graph.constants),
        (*graph.states, *(State(*_other((x.name, x.start, x.next))) for x in graph.states)),
        _both(graph.placements),
    )
    specialized = options.specialized and options.specialized + _other(options.specialized)
    return Case(
        twice,
        replace(options, variants=_both(options.variants), specialized=specialized),
        tuple(x and (*x, *map(_other, runs.popleft())) for x in case.steps),
    )

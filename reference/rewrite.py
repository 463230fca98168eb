"""Changes to a whole graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from texeltwin.reference.dtypes import FLOATS, Array, dtype_of, narrow
from texeltwin.reference.errors import Error, UnsupportedError
from texeltwin.reference.graph import Graph, Metas, Node, Placement, State
from texeltwin.reference.inputs import Input

PRECISIONS = {"fp32": "float32", "fp16": "float16"}


def pruned(graph: Graph) -> Graph:
    """The graph without the nodes and constants that no output, state or guard depends on.

    A guard on an input that has been taken out goes too.
    """
    defined = {*(x.name for x in graph.inputs), *(node.output for node in graph.nodes)}
    guards = tuple(guard for guard in graph.guards if defined.issuperset(guard.needs))
    needed = {*graph.results, *(name for guard in guards for name in guard.needs)}
    nodes = []
    for node in reversed(graph.nodes):
        if node.output in needed:
            nodes.append(node)
            needed.update(node.needs)
    needed.update(x.name for x in (*graph.inputs, *graph.states))
    return replace(
        graph,
        nodes=tuple(reversed(nodes)),
        constants={name: x for name, x in graph.constants.items() if name in needed},
        placements={name: x for name, x in graph.placements.items() if name in needed},
        guards=guards,
    )


def extracted(
    graph: Graph, nodes: Sequence[Node], metas: Metas, placements: Mapping[str, Placement]
) -> Graph:
    """These nodes alone, at the shapes of one run. What they read from other nodes is an input."""

    def fixed(node: Node) -> Node:
        inputs = tuple(
            metas[x] if isinstance(x, str) and isinstance(metas[x], int) else x for x in node.inputs
        )
        return replace(node, inputs=inputs, attrs=node.attrs_in(metas))

    own = tuple(map(fixed, nodes))
    known = {node.output for node in own} | graph.constants.keys()
    read = dict.fromkeys(x for node in own for x in node.needs if x not in known)
    inputs = tuple(Input(name, metas[name].dtype, metas[name].shape) for name in read)
    places = {**graph.placements, **placements}
    return pruned(Graph(inputs, own, (own[-1].output,), graph.constants, (), places))


def _saturated(array: Array, dtype: str) -> Array:
    """A finite constant stays finite: a mask of -1e9 must not turn into NaN when it meets a 0."""
    if dtype_of(array) not in FLOATS:
        return array
    result = narrow(array, dtype)
    if result.itemsize < array.itemsize and np.isinf(result).any():
        largest = np.finfo(dtype).max
        result = np.where(np.isinf(array), result, result.clip(-largest, largest))
    return result


def in_precision(graph: Graph, precision: str | None) -> Graph:
    """The graph with every float in one precision. Its inputs and outputs keep their dtypes."""
    if precision is None:
        if graph.replaced_dtypes:
            raise UnsupportedError(
                f"the graph uses {' and '.join(graph.replaced_dtypes)}: "
                "set precision to fp32 or fp16 to say what to run it in"
            )
        return graph
    if precision not in PRECISIONS:
        raise Error(f"precision must be fp32 or fp16, not {precision!r}")
    dtype = PRECISIONS[precision]
    other = next(x for x in FLOATS if x != dtype)
    inner = {
        x.name: f"{x.name}:{dtype}"
        for x in graph.inputs
        if isinstance(x, Input) and x.dtype == other
    }
    outer = {x: f"{x}:{other}" for x in graph.outputs if graph.bounds[x].dtype == other}
    nodes = [Node("cast", (name,), cast, {"dtype": dtype}) for name, cast in inner.items()]
    for node in graph.nodes:
        inputs = tuple(inner.get(x, x) if isinstance(x, str) else x for x in node.inputs)
        attrs = {**node.attrs, "dtype": dtype} if node.attrs.get("dtype") == other else node.attrs
        nodes.append(replace(node, inputs=inputs, attrs=attrs))
    nodes += [Node("cast", (inner.get(x, x),), cast, {"dtype": other}) for x, cast in outer.items()]
    placements = {inner[x]: place for x, place in graph.placements.items() if x in inner}
    return replace(
        graph,
        nodes=tuple(nodes),
        outputs=tuple(outer.get(x, x) for x in graph.outputs),
        constants={name: _saturated(x, dtype) for name, x in graph.constants.items()},
        states=tuple(
            State(s.name, _saturated(s.start, dtype), inner.get(s.next, s.next))
            for s in graph.states
        ),
        placements={**graph.placements, **placements},
        replaced_dtypes=(),
    )

"""Runs each long sum of a graph again, alone and at the same shapes, on data with narrow bounds.

A probe is an ordinary case, held to the same bounds as any other, and so adds no false alarm.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from texeltwin.accelerated.compiler.fusion import chains
from texeltwin.formats.case import Case
from texeltwin.formats.executorch.edit import Cutter
from texeltwin.fuzz.judge.comparison import LONG
from texeltwin.fuzz.judge.probe_data import PROBERS, ProbedNode
from texeltwin.reference.arithmetic import Arithmetic
from texeltwin.reference.dtypes import FLOATS, Array, narrow
from texeltwin.reference.errors import LimitError
from texeltwin.reference.estimate import finite_size
from texeltwin.reference.graph import Graph, Metas, Node
from texeltwin.reference.op import Meta
from texeltwin.reference.protocol import Observation, placements_of
from texeltwin.reference.rewrite import extracted

# By accumulator: the most terms that a sum may have and not be probed.
_LONG_IN = {"float32": LONG, "float16": 24}


class Piece(NamedTuple):
    """A node, the views that it reads through, and the nodes that were fused after it."""

    graph: Graph
    node: Node
    # The values of the whole graph whose kernels this piece tests.
    results: list[str]


def _tensors(node: Node, metas: Metas) -> list[str]:
    return [x for x in node.inputs if isinstance(x, str) and isinstance(metas[x], Meta)]


def _form(piece: Graph) -> object:
    """A key that is equal for pieces that differ only in their names and weights."""
    order = dict.fromkeys(name for x in piece.nodes for name in (*x.needs, x.output))
    numbers = {name: i for i, name in enumerate(order)}
    nodes = [(x.form, [numbers[name] for name in x.needs]) for x in piece.nodes]
    tensors = [(piece.bounds[x], x in piece.constants, piece.placements.get(x)) for x in order]
    return repr((nodes, tensors))


def _needs_probes(node: Node, metas: Metas, arithmetic: Arithmetic) -> bool:
    tensors = (metas[x] for x in (*_tensors(node, metas), node.output))
    if node.op not in PROBERS or (dtype := node.working_dtype(metas)) not in FLOATS:
        return False
    is_long = node.terms(metas) > _LONG_IN[arithmetic.accumulator(dtype)]
    return is_long and all(all(x.shape) for x in tensors)


def pieces(
    case: Case,
    runs: Sequence[Metas],
    seen: Mapping[str, Observation] | None,
    arithmetic: Arithmetic,
) -> list[Piece]:
    """A piece for each length of each long sum. Equal nodes with equal kernels share one.

    For a black box `seen` is None. Each of its nodes is probed, and each that it may have fused is
    also probed with the nodes after it.
    """
    graph, stored = case.graph, seen or {}
    nodes = {x.output: x for x in graph.tensor_nodes}
    positions = {name: i for i, name in enumerate(nodes)}
    found: dict[object, Piece] = {}

    def views(name: str, metas: Metas) -> Iterator[str]:
        while name in nodes and name not in stored and nodes[name].definition.moves:
            if len(sources := _tensors(nodes[name], metas)) != 1:
                return
            yield name
            name = sources[0]

    def add(covers: Sequence[str], kernels: object) -> list[Piece]:
        node, added = nodes[covers[0]], []
        long = (x for x in reversed(runs) if _needs_probes(node, x, arithmetic))
        for metas in {node.terms(x): x for x in long}.values():
            names = {*covers, *(x for name in _tensors(node, metas) for x in views(name, metas))}
            own = [nodes[x] for x in sorted(names, key=positions.__getitem__)]
            read = (x for each in own for x in (*each.needs, each.output) if x in stored)
            places = placements_of(stored[x] for x in read if x not in graph.constants)
            piece = extracted(graph, own, metas, places)
            head = next(x for x in piece.nodes if x.output == node.output)
            added.append(found.setdefault((_form(piece), kernels), Piece(piece, head, [])))
        return added

    for stage in (x for x in stored.values() if x.covers):
        variant = case.options.variants.get(stage.covers[0])
        is_specialized = stage.name in (case.options.specialized or ())
        for piece in add(stage.covers, (stage.shaders, variant, is_specialized)):
            piece.results.append(stage.name)
    for chain in chains(graph) if seen is None else ():
        for piece in add([chain[0].output], chain[0].output):
            piece.results.append(chain[0].output)
        if chain[1:]:
            add([x.output for x in chain], None)
    return list(found.values())


def file_pieces(graph: Graph, arithmetic: Arithmetic) -> list[Piece]:
    """A piece for each call in the graph's file that has a long sum: that very call, cut out."""
    long = [x for x in graph.tensor_nodes if _needs_probes(x, graph.bounds, arithmetic)]
    if not (long and graph.file and graph.file.held):
        return []
    cutter, found = Cutter(graph), dict[object, Piece]()
    for node in long:
        span = cutter.call_of(node.origin)
        if not (cut := span and cutter.cut(span)):
            continue
        nodes = list(cut.graph.nodes)
        head = next((x for x in nodes if (x.op, x.origin) == (node.op, node.origin)), None)
        # A probe sets the operands through the views that come before the node.
        before = nodes[: nodes.index(head) + 1] if head else []
        if not head or any(x.symbols or x not in cut.graph.tensor_nodes for x in before):
            continue
        if all(x.definition.moves and len(x.inputs) == 1 for x in before[:-1]):
            piece = found.setdefault(_form(cut.graph), Piece(cut.graph, head, []))
            piece.results.extend(x.output for x in graph.nodes if x.origin == node.origin)
    return list(found.values())


def _sources(piece: Piece) -> dict[int, tuple[str, Array | None]]:
    """By operand: the array that it is a view of, and the index there of each of its elements."""
    graph, makers = piece.graph, {x.output: x for x in piece.graph.nodes}
    sources: dict[int, tuple[str, Array | None]] = {}
    for i, name in enumerate(piece.node.inputs):
        if not isinstance(name, str):
            continue
        views: list[Node] = []
        while name in makers:
            views.insert(0, makers[name])
            name = views[0].needs[0]
        places = None
        if views:
            shape = graph.bounds[name].shape
            places = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
            for view in views:
                places = view.definition.value(places, **view.attrs)
        sources[i] = (name, places)
    return sources


def _typical(weights: Array) -> float:
    sample = finite_size(weights.flat[:: weights.size // 4096 | 1])
    return float(np.clip(sample.mean(), 2.0**-10, 16))


def probe_cases(piece: Piece, case: Case) -> Iterator[tuple[Case, list[str]]]:
    """The piece's probes, with a label for each step. Those with the same weights share a case."""
    graph, node, metas = piece.graph, piece.node, piece.graph.bounds
    rng, sources, dtype = np.random.default_rng(0), _sources(piece), node.working_dtype(metas)
    factors = [sources[i][0] for i in (0, 1) if i in sources]
    probed = ProbedNode(
        [metas[x].shape if isinstance(x, str) else None for x in node.inputs],
        [i in sources and sources[i][0] in graph.constants for i in range(len(node.inputs))],
        node.attrs,
        dtype,
        node.terms(metas),
        math.prod(metas[node.output].shape),
        next((_typical(graph.constants[x]) for x in factors if x in graph.constants), 1),
    )
    # What is only added to the sum is zero, so that its rounding hides nothing.
    ordinary = {
        x.name: narrow(rng.standard_normal(shape, np.float32), dtype)
        if x.name in factors
        else np.zeros(shape, dtype)
        for x in graph.inputs
        for shape in [metas[x.name].shape]
    }

    def arrays(operands: Mapping[int, Array]) -> dict[str, Array]:
        made: dict[str, Array] = {}
        for i, wanted in operands.items():
            name, places = sources[i]
            if places is None:
                made[name] = np.array(wanted, dtype, order="C")
            else:
                made.setdefault(name, np.zeros(*metas[name])).reshape(-1)[places] = wanted
        return made

    def weights(probe: tuple[str, Mapping[int, Array]]) -> list[int]:
        return [id(x) for i, x in probe[1].items() if probed.is_constant[i]]

    for _, group in itertools.groupby(list(PROBERS[node.op](probed, rng)), weights):
        labels, probes = zip(*group)
        fixed = arrays({i: x for i, x in probes[0].items() if probed.is_constant[i]})
        varied = (arrays({i: x for i, x in p.items() if not probed.is_constant[i]}) for p in probes)
        steps = tuple(list((ordinary | x).values()) for x in varied)
        if fixed and graph.file:
            raise LimitError("a probe cannot change the weights in a file")
        built = replace(graph, constants={**graph.constants, **fixed}) if fixed else graph
        yield Case(built, case.options, steps), list(labels)

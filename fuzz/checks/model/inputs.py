"""The runs that check a model: at its bound, and at smaller shapes that it accepts."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from texeltwin.reference.dtypes import FLOATS, Array, Shape, narrow
from texeltwin.reference.errors import Error
from texeltwin.reference.graph import Graph
from texeltwin.reference.inputs import Input, IntInput, smaller_sizes
from texeltwin.reference.protocol import Arguments

Sizes = tuple[Shape | int, ...]
# Integers with no table to index stay below this.
_SMALL = 10
# How many subsets of the dims with one bound are tried.
_MAX_TRIES = 32


def _accepts(graph: Graph, sizes: Sequence[Shape | int | Array]) -> bool:
    try:
        graph.infer(sizes)
    except Error:
        return False
    return True


def _moved(sizes: Sizes, places: Sequence[tuple[int, int]], size: int) -> Sizes:
    return tuple(
        x if isinstance(x, int) else tuple(size if (i, d) in places else n for d, n in enumerate(x))
        for i, x in enumerate(sizes)
    )


def _towards(graph: Graph, target: Sizes) -> Sizes:
    """Input sizes as near to `target` as the graph allows.

    A .pte does not say which dims vary or are tied. Those that are tied have one bound, so each
    such group is moved as far as it can be: all of it, or else the largest part that works.
    """
    if _accepts(graph, target):
        return target
    sizes = tuple(graph.largest_sizes)
    groups: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for i, (bound, wanted) in enumerate(zip(sizes, target)):
        if isinstance(bound, tuple) and isinstance(wanted, tuple):
            for dim, move in enumerate(zip(bound, wanted)):
                if move[0] != move[1]:
                    groups.setdefault(move, []).append((i, dim))
    for (_, size), places in groups.items():
        counts = range(len(places), 0, -1)
        subsets = (x for count in counts for x in itertools.combinations(places, count))
        tries = (_moved(sizes, subset, size) for subset in itertools.islice(subsets, _MAX_TRIES))
        sizes = next((x for x in tries if _accepts(graph, x)), sizes)
    return sizes


def _shapes(graph: Graph) -> list[Sizes]:
    smaller = (_towards(graph, target) for target in smaller_sizes(graph.inputs))
    return list(dict.fromkeys([tuple(graph.largest_sizes), *smaller]))


def generated(graph: Graph, sizes: Sizes, seed: int = 0) -> Arguments:
    """Normal floats, and integers that are valid indices of every table in the graph."""
    rng = np.random.default_rng(seed)
    tables = [
        graph.bounds[str(node.inputs[0])].shape[node.attrs["dim"]]
        for node in graph.tensor_nodes
        if node.definition.takes_indices
    ]
    # An integer that a shape may depend on takes a value that the graph is known to accept.
    read = {node.inputs[0]: node.attrs["example"] for node in graph.nodes if node.reads_data}

    def draw(x: Input | IntInput, shape: Shape | int) -> Array | int:
        if isinstance(x, IntInput) or isinstance(shape, int):
            return int(np.asarray(shape))
        if x.name in read:
            return np.full(shape, read[x.name], x.dtype)
        if x.dtype in FLOATS:
            return narrow(rng.standard_normal(shape), x.dtype)
        top = 2 if x.dtype == "bool" else min(min(tables, default=_SMALL), np.iinfo(x.dtype).max)
        return narrow(rng.integers(max(top, 1), size=shape), x.dtype)

    return list(map(draw, graph.inputs, sizes))


def _resized(x: Array | int, shape: Shape | int) -> Array | int:
    """The input cropped or repeated, so that its values stay like those that the user gave."""
    if isinstance(x, int) or isinstance(shape, int):
        return int(np.asarray(shape))
    places = np.ix_(*(np.arange(new) % old for old, new in zip(x.shape, shape)))
    return np.asarray(x[places])


def _more(graph: Graph, given: Sequence[Arguments], resize: bool) -> Iterator[Arguments]:
    done = {tuple(x if isinstance(x, int) else x.shape for x in step) for step in given}
    usable = next((step for step in given if all(map(np.size, step))), None)
    for seed, sizes in enumerate(
        _shapes(graph) if resize else [] if given else [tuple(graph.largest_sizes)]
    ):
        if sizes not in done:
            yield list(map(_resized, usable, sizes)) if usable else generated(graph, sizes, seed)


def runs(
    graph: Graph, given: Sequence[Arguments], resize: bool = True, source: Graph | None = None
) -> list[Arguments]:
    """The user's runs, then with `resize` one at each shape that those leave out.

    The shapes are those of `source`, if the graph was exported from one.
    """
    more = _more(source or graph, given, resize)
    steps = [*given, *(step for step in more if _accepts(graph, step))]
    # A state shows its faults only from the second run.
    return steps * 2 if graph.states and len(steps) == 1 else steps

"""Makes one case from another: with fewer nodes, other tensors or shorter dims."""

import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from texeltwin.formats.case import Case
from texeltwin.reference.dtypes import Array, dtype_of
from texeltwin.reference.errors import Error
from texeltwin.reference.graph import Graph, Metas, Node, Placement
from texeltwin.reference.inputs import Dim, Input
from texeltwin.reference.interpreter import run
from texeltwin.reference.protocol import Arguments
from texeltwin.reference.rewrite import extracted, pruned
from texeltwin.reference.strides import arranged, arrangement


def all_metas(case: Case) -> list[Metas]:
    """The shapes at the bounds and in each run. Raises Error if the case is not valid."""
    return [case.graph.bounds, *(case.graph.infer(x) for x in case.steps if x is not None)]


def only(case: Case, name: str, steps: Sequence[Arguments | None]) -> Case:
    """The case with this value as its only output, and nothing that the value does not need."""
    graph = pruned(replace(case.graph, outputs=(name,)))
    needed = {*graph.results, *(name for node in graph.nodes for name in node.needs)}
    kept = [i for i, x in enumerate(graph.inputs) if x.name in needed]
    graph = pruned(replace(graph, inputs=tuple(graph.inputs[i] for i in kept)))
    return Case(graph, case.options, tuple(step and [step[i] for i in kept] for step in steps))


def _values(graph: Graph, arguments: Arguments, names: tuple[str, ...]) -> list[Array]:
    """The named values, as the reference has them in a first run."""
    starts = tuple(replace(x, next=x.name) for x in graph.states)
    return run(pruned(replace(graph, outputs=names, states=starts)), arguments)[0]


def cut_out(
    case: Case,
    nodes: Sequence[Node],
    arguments: Arguments,
    placements: Mapping[str, Placement] = {},
    known: tuple[Metas, Mapping[str, Array]] | None = None,
) -> Case:
    """These nodes alone, at the shapes of one run, and fed with the reference's values in it.

    `known` gives that run's shapes and values, if the caller has them.
    """
    graph = case.graph
    alone = extracted(graph, nodes, known[0] if known else graph.infer(arguments), placements)
    names = tuple(x.name for x in alone.inputs)
    data = [known[1][x] for x in names] if known else _values(graph, arguments, names)
    strides = {x.name: arrangement(a) for x, a in zip(graph.inputs, arguments)}
    return Case(alone, case.options, ([arranged(x, strides.get(k)) for k, x in zip(names, data)],))


def _input(name: str, largest: Array, given: Sequence[Array]) -> Input:
    lows = (min(sizes) for sizes in zip(largest.shape, *(x.shape for x in given)))
    dims = (high if low == high else Dim(low, high) for low, high in zip(lows, largest.shape))
    return Input(name, dtype_of(largest), tuple(dims))


def with_tensors(case: Case, change: Callable[[str, Array], Array]) -> Case:
    """The case with `change` applied to each input and constant. It may change their shapes."""
    graph, runs = case.graph, [list(step) for step in case.steps if step is not None]
    inputs = list(graph.inputs)
    for i, x in enumerate(inputs):
        if isinstance(x, Input):
            given = [change(x.name, np.asarray(step[i])) for step in runs]
            inputs[i] = _input(x.name, change(x.name, np.ones(x.shape, x.dtype)), given)
            for step, array in zip(runs, given):
                step[i] = arranged(array, arrangement(step[i]))
    constants = {name: change(name, x) for name, x in graph.constants.items()}
    steps = tuple(None if step is None else runs.pop(0) for step in case.steps)
    return Case(replace(graph, inputs=tuple(inputs), constants=constants), case.options, steps)


def with_inputs_for(case: Case, nodes: Sequence[Node]) -> Case:
    """The case without these nodes: new inputs hold the reference's values for them.

    Unlike `cut_out` it keeps every run and its shapes. The graph must have no state.
    """
    graph, gone = case.graph, {node.output for node in nodes}
    rest = tuple(x for x in graph.nodes if x.output not in gone)
    read = (name for node in rest for name in node.needs if name in gone)
    names = tuple(dict.fromkeys(read))
    runs = [step for step in case.steps if step is not None]
    given = [[x.copy() for x in _values(graph, step, names)] for step in runs]
    fed = (_input(x, np.ones(*graph.bounds[x]), own) for x, own in zip(names, zip(*given)))
    steps = [[*step, *values] for step, values in zip(runs, given)]
    graph = replace(graph, inputs=(*graph.inputs, *fed), nodes=rest)
    return only(replace(case, graph=graph), graph.outputs[0], steps)


def with_shorter_dims(case: Case, tried: Container[object]) -> Iterator[tuple[object, Case]]:
    """Each cut that is not in `tried`, with its key. A case may be invalid.

    Dims of one size may have to stay equal, so they are cut together first, then one by one.
    """
    graph = case.graph
    names = [*graph.constants, *(x.name for x in graph.inputs if isinstance(x, Input))]
    together: dict[tuple[Any, ...], list[tuple[str, int]]] = {}
    for name in names:
        shape = graph.bounds[name].shape
        for dim, length in enumerate(shape):
            for key in ((length,), (length, dim - len(shape)), (length, name, dim)):
                together.setdefault(key, []).extend([(name, dim)] if length > 1 else [])
    groups = {tuple(dims): key[0] for key, dims in together.items() if dims}
    for dims, length in sorted(groups.items(), key=lambda x: (-x[1], -len(x[0]))):
        half = length // 2
        # A long dim that fails only past some size closes in on that size by ever smaller cuts.
        closer = ((0, length - (length >> shift)) for shift in range(2, length.bit_length() - 4))
        parts = ((0, 1), (0, half), (half, length), *closer, (0, length - 1), (1, length))
        for part in dict.fromkeys(parts):
            if (attempt := (dims, length, part)) not in tried:
                smaller = with_tensors(case, functools.partial(_part, dims, slice(*part)))
                if not is_valid(smaller):
                    smaller = _with_attrs(smaller, length, part[1] - part[0])
                yield attempt, smaller


def _with_attrs(case: Case, old: int, new: int) -> Case:
    """The case with each attribute that equals the old size, as `groups` may, set to the new."""

    def changed(x: Any) -> Any:
        return tuple(map(changed, x)) if isinstance(x, tuple) else new if x == old else x

    nodes = (
        replace(x, attrs={k: changed(a) for k, a in x.attrs.items()}) for x in case.graph.nodes
    )
    return replace(case, graph=replace(case.graph, nodes=tuple(nodes)))


def _part(dims: Container[tuple[str, int]], part: slice, name: str, x: Array) -> Array:
    return np.array(x[tuple(part if (name, i) in dims else slice(None) for i in range(x.ndim))])


def is_valid(case: Case) -> bool:
    try:
        all_metas(case)
    except Error:
        return False
    return True

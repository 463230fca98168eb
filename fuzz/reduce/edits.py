"""Ways to make another case from part of one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from texeltwin.formats.case import Case
from texeltwin.reference.dtypes import Array, dtype_of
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

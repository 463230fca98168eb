"""Smaller cases made from a failing one, by what the judge said of it."""

import contextlib
import functools
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from texeltwin.formats.case import Case, dumps
from texeltwin.fuzz.verdicts.verdict import Verdict
from texeltwin.reference.dtypes import Array, dtype_of
from texeltwin.reference.errors import DataError, Error
from texeltwin.reference.graph import Graph, Metas, Node, Placement
from texeltwin.reference.inputs import Dim, Input
from texeltwin.reference.interpreter import Values, evaluate, walk
from texeltwin.reference.ops import OPS
from texeltwin.reference.protocol import Arguments
from texeltwin.reference.rewrite import extracted, pruned
from texeltwin.reference.strides import arranged, arrangement


def size(case: Case) -> tuple[int, int, int]:
    """Smaller is simpler: by nodes, then runs, then elements."""
    arrays = [*case.graph.constants.values(), *(x for step in case.steps for x in step or ())]
    return len(case.graph.nodes), len(case.steps), sum(np.size(x) for x in arrays)


def only(case: Case, name: str, steps: Sequence[Arguments | None]) -> Case:
    """Just what one value needs."""
    graph = pruned(replace(case.graph, outputs=(name,)))
    needed = {*graph.results, *(name for node in graph.nodes for name in node.needs)}
    kept = [i for i, x in enumerate(graph.inputs) if x.name in needed]
    graph = pruned(replace(graph, inputs=tuple(graph.inputs[i] for i in kept)))
    return Case(graph, case.options, tuple(step and [step[i] for i in kept] for step in steps))


def _values(graph: Graph, arguments: Arguments, names: tuple[str, ...]) -> list[Array]:
    """As the reference has them in a first run."""
    values: Values[Array] = Values(graph, arguments, np.asarray)
    values.update({state.name: state.start for state in graph.states})
    needed = pruned(replace(graph, outputs=names, states=()))
    return walk(needed, graph.infer(arguments), values, evaluate)[0]


def cut_out(
    graph: Graph, nodes: Sequence[Node], metas: Metas, placements: Mapping[str, Placement]
) -> Graph:
    """As `extracted`, at a cost that does not grow with the rest of the graph."""
    names = [x for node in nodes for x in (*node.needs, node.output)]
    constants = {x: graph.constants[x] for x in names if x in graph.constants}
    places = {x: graph.placements[x] for x in names if x in graph.placements}
    part = replace(graph, constants=constants, placements=places)
    return extracted(part, nodes, metas, placements)


def cut(
    case: Case, nodes: Sequence[Node], arguments: Arguments, placements: Mapping[str, Placement]
) -> Case:
    """These nodes alone, at the shapes of one run, fed with the reference's values."""
    alone = extracted(case.graph, nodes, case.graph.infer(arguments), placements)
    data = _values(case.graph, arguments, tuple(x.name for x in alone.inputs))
    given = {x.name: arrangement(a) for x, a in zip(case.graph.inputs, arguments)}
    fed = [arranged(array, given.get(x.name)) for x, array in zip(alone.inputs, data)]
    return Case(alone, case.options, (fed,))


def candidates(case: Case, verdict: Verdict) -> Iterator[Case]:
    """The most promising first. Each must be judged again, since it may not fail."""
    finding, graph = verdict.finding, case.graph
    assert finding
    arguments = case.steps[finding.step] if case.steps else None
    nodes = [node for node in graph.nodes if node.op in OPS]
    # A crash, or a backend that cannot be observed, names no node: any one may do it alone.
    suspects = (
        [[node for node in nodes if node.output in finding.covers]]
        if finding.covers
        else [[node] for node in nodes]
    )
    for guilty in suspects if arguments is not None and len(graph.nodes) > 1 else ():
        try:
            yield cut(case, guilty, arguments or (), verdict.placements)
        except DataError:
            break
    if finding.value in graph.bounds:
        yield only(case, finding.value, [arguments])
        yield only(case, finding.value, case.steps[: finding.step + 1])


def _input(name: str, largest: Array, given: Sequence[Array]) -> Input:
    lows = (min(sizes) for sizes in zip(largest.shape, *(x.shape for x in given)))
    dims = (high if low == high else Dim(low, high) for low, high in zip(lows, largest.shape))
    return Input(name, dtype_of(largest), tuple(dims))


def with_tensors(case: Case, change: Callable[[str, Array], Array]) -> Case:
    """With each input and constant changed, given its name. Shapes and dtypes may change too."""
    graph, runs = case.graph, [list(step) for step in case.steps if step is not None]
    inputs = list(graph.inputs)
    for i, x in enumerate(inputs):
        if isinstance(x, Input):
            given = [change(x.name, np.asarray(run[i])) for run in runs]
            inputs[i] = _input(x.name, change(x.name, np.ones(x.shape, x.dtype)), given)
            for run, array in zip(runs, given):
                run[i] = arranged(array, arrangement(run[i]))
    constants = {name: change(name, x) for name, x in graph.constants.items()}
    steps = tuple(None if step is None else runs.pop(0) for step in case.steps)
    return Case(replace(graph, inputs=tuple(inputs), constants=constants), case.options, steps)


def _fed(case: Case, nodes: Sequence[Node]) -> Case:
    """With inputs in place of these nodes, which hold the reference's values for them."""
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


def without_first(case: Case, count: int) -> Case:
    """For a graph with no state. Its first output must come from a later node."""
    return _fed(case, [node for node in case.graph.nodes if node.op in OPS][:count])


def fewer_nodes(case: Case, step: int) -> Iterator[Case]:
    """Cases with fewer nodes or runs, or at fixed shapes. `step` is the one that fails."""
    graph, arguments = case.graph, (case.steps and case.steps[step]) or ()
    nodes = [node for node in graph.nodes if node.op in OPS]
    if len(graph.outputs) > 1 or len(nodes) > 1:
        parts = (only(case, node.output, case.steps) for node in nodes)
        yield from (x for x in parts if size(x) < size(case) or len(graph.outputs) > 1)
    if len(graph.outputs) > 1 or graph.states or not nodes:
        return
    with contextlib.suppress(DataError):
        if len(case.steps) > 1 or graph.infer(arguments) != graph.bounds:
            yield cut(case, nodes, arguments, {})
        yield from (_fed(case, [node]) for node in nodes[:-1])
    if len(case.steps) > 1:
        yield replace(case, steps=(arguments,))


def _smaller_tensors(case: Case, tried: Container[object]) -> Iterator[tuple[object, Case]]:
    """Cases with some dims cut short, which may not be valid. Each has a key, to leave it out by.

    Dims of one size may have to stay equal, so they are cut together before each is by itself.
    """
    graph = case.graph
    names = [*graph.constants, *(x.name for x in graph.inputs if isinstance(x, Input))]
    together: dict[tuple[Any, ...], list[tuple[str, int]]] = {}
    for name in names:
        shape = graph.bounds[name].shape
        for dim, length in enumerate(shape):
            for key in ((length,), (length, dim - len(shape)), (length, name, dim)):
                together.setdefault(key, []).extend([(name, dim)] * (length > 1))
    groups = {tuple(dims): key[0] for key, dims in together.items() if dims}
    for dims, length in sorted(groups.items(), key=lambda x: (-x[1], -len(x[0]))):
        half = length // 2
        # A long dim that fails only past some size closes in on that size by ever smaller cuts.
        closer = ((0, length - (length >> shift)) for shift in range(2, length.bit_length() - 4))
        parts = ((0, 1), (0, half), (half, length), *closer, (0, length - 1), (1, length))
        for part in dict.fromkeys(parts):
            if (attempt := (dims, length, part)) not in tried:
                smaller = with_tensors(case, functools.partial(_part, dims, slice(*part)))
                if not _is_valid(smaller):
                    smaller = _with_attrs(smaller, length, part[1] - part[0])
                yield attempt, smaller


def _with_attrs(case: Case, old: int, new: int) -> Case:
    """An attribute that equals a size, as `groups` or a `shape` may, has to follow it."""

    def changed(x: Any) -> Any:
        return tuple(map(changed, x)) if isinstance(x, tuple) else new if x == old else x

    nodes = (
        replace(x, attrs={k: changed(a) for k, a in x.attrs.items()}) for x in case.graph.nodes
    )
    return replace(case, graph=replace(case.graph, nodes=tuple(nodes)))


def _part(dims: Container[tuple[str, int]], part: slice, name: str, x: Array) -> Array:
    return np.array(x[tuple(part if (name, i) in dims else slice(None) for i in range(x.ndim))])


def _is_valid(case: Case) -> bool:
    try:
        case.graph.bounds  # noqa: B018  It raises if an op refuses its operands.
        for step in filter(None, case.steps):
            case.graph.infer(step)
    except Error:
        return False
    return True


def cut_tensors(case: Case, takes: Callable[[Case], bool], deadline: float) -> bool:
    """Offer valid cases with shorter dims, each cut from the last one taken.

    Gives whether they ran out before the time did.
    """
    tried = set[object]()
    while True:
        for key, smaller in _smaller_tensors(case, tried):
            if time.monotonic() > deadline:
                return False
            if _is_valid(smaller) and takes(smaller):
                case = smaller
                break
            tried.add(key)
        else:
            return True


class Smallest:
    """The simplest case yet that fails for one cause."""

    def __init__(self, case: Case, verdict: Verdict, judge: Callable[[Case], Verdict]) -> None:
        assert verdict.finding
        self.case, self.verdict, self.repeated = verdict.added_case or case, verdict, False
        self._cause, self._judge = verdict.finding.cause, judge
        self._known: dict[int, bool] = {}

    def still_fails(self, case: Case) -> bool:
        # Many different draws give one case.
        key = hash(dumps(case))
        if key not in self._known:
            verdict = self._judge(case)
            self._known[key] = bool(verdict.finding and verdict.finding.cause == self._cause)
            self.repeated |= self._known[key]
            case = verdict.added_case or case
            if self._known[key] and size(case) <= size(self.case):
                self.case, self.verdict = case, verdict
        return self._known[key]

    def cut_down(self) -> None:
        for case in candidates(self.case, self.verdict):
            if size(case) < size(self.case) and self.still_fails(case):
                return

"""The reducer's passes. Each offers it cases that are simpler in one way."""

import bisect
import contextlib
import functools
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from texeltwin.formats.case import Case, dumps
from texeltwin.fuzz.generate.seeded import CaseDrawer, Recipe
from texeltwin.fuzz.reduce.edits import cut_out, is_valid, only, with_inputs_for, with_shorter_dims
from texeltwin.fuzz.reduce.reducer import Reducer, size
from texeltwin.fuzz.reduce.traits import Traits, data_traits
from texeltwin.fuzz.verdicts.ordinary import LARGEST, arrays_of, with_elements
from texeltwin.fuzz.verdicts.verdict import Failure
from texeltwin.reference.dtypes import Array
from texeltwin.reference.errors import DataError, Error


def redraw(reducer: Reducer, seconds: float, drawer: CaseDrawer, recipe: Recipe) -> None:
    """Have Hypothesis shrink the draws that made the case."""
    known: dict[int, bool] = {}

    def fails(case: Case) -> bool:
        if (key := hash(dumps(case))) not in known:  # Many different draws give one case.
            known[key] = reducer.offer(case)
        return known[key]

    drawer.shrink(recipe, fails, seconds)


def _blamed_parts(failure: Failure) -> Iterator[Case]:
    case, finding, placements = failure
    arguments = case.steps[finding.step] if case.steps else None
    nodes = case.graph.tensor_nodes
    blamed = [node for node in nodes if node.output in finding.covers]
    # A crash, or a backend that cannot be observed, names no node: any one may fail alone.
    suspects = [blamed] if finding.covers else [[node] for node in nodes]
    if arguments is not None and len(case.graph.nodes) > 1:
        with contextlib.suppress(DataError):
            yield from (cut_out(case, x, arguments, placements) for x in suspects)
    if finding.value in case.graph.bounds:
        yield only(case, finding.value, [arguments])
        yield only(case, finding.value, case.steps[: finding.step + 1])


def cut_to_blamed(reducer: Reducer) -> None:
    """Keep only the nodes that the finding blames, or else only what the wrong value needs."""
    largest = size(reducer.failure.case)
    any(size(x) < largest and reducer.offer(x) for x in _blamed_parts(reducer.failure))


def bisect_nodes(reducer: Reducer) -> None:
    """Find the earliest node whose result fails, then the latest start from which it does."""
    case, finding, _ = reducer.failure
    steps = case.steps[: finding.step + 1]
    names = [node.output for node in case.graph.tensor_nodes]
    if finding.value in names:
        names = names[: names.index(finding.value) + 1]
    bisect.bisect_left(names, True, key=lambda name: reducer.offer(only(case, name, steps)))
    prefix = reducer.failure.case
    nodes = prefix.graph.tensor_nodes

    def passes_without(count: int) -> bool:
        try:
            return not reducer.offer(with_inputs_for(prefix, nodes[:count]))
        except DataError:
            return True

    if not prefix.graph.states and len(prefix.graph.outputs) == 1:
        bisect.bisect_left(range(1, len(nodes)), True, key=passes_without)
    if len(left := reducer.failure.case.graph.tensor_nodes) > 1:
        remark = f"It takes {len(left)} nodes to go wrong, from {left[0].label} to {left[-1].label}"
        covers = tuple(x.output for x in left)
        reducer.failure = reducer.failure.with_finding(covers=covers, remark=remark)


def _with_fewer_nodes(case: Case, step: int) -> Iterator[Case]:
    graph, arguments = case.graph, (case.steps and case.steps[step]) or ()
    nodes = graph.tensor_nodes
    if len(graph.outputs) > 1 or len(nodes) > 1:
        parts = (only(case, node.output, case.steps) for node in nodes)
        yield from (x for x in parts if size(x) < size(case) or len(graph.outputs) > 1)
    if len(graph.outputs) > 1 or graph.states or not nodes:
        return
    with contextlib.suppress(DataError):
        if len(case.steps) > 1 or graph.infer(arguments) != graph.bounds:
            yield cut_out(case, nodes, arguments)
        yield from (with_inputs_for(case, [node]) for node in nodes[:-1])
    if len(case.steps) > 1:
        yield replace(case, steps=(arguments,))


def drop_nodes(reducer: Reducer) -> None:
    """Take away nodes, outputs, steps and resizing, one at a time, until none can go."""
    while True:
        case, finding, _ = reducer.failure
        if not any(map(reducer.offer, _with_fewer_nodes(case, finding.step))):
            return


def remove_traits(reducer: Reducer, traits: Traits) -> None:
    """Take away each trait that the failure does not need."""
    for remove in traits(reducer.failure.case).values():
        try:
            plainer = remove(reducer.failure.case)
        except Error:
            continue
        if is_valid(plainer):
            reducer.offer(plainer)


def _clipped(limit: float, x: Array) -> Array:
    """Integers are left alone, since a large one is mostly a fault's cause through its low bits."""
    if x.dtype.kind != "f":
        return x
    limit = min(limit, float(np.finfo(x.dtype).max))
    return np.asarray(np.clip(x, -limit, limit))


def make_ordinary(reducer: Reducer) -> None:
    """Take away unusual data. Large values and infinities that must stay are made smaller."""
    remove_traits(reducer, data_traits)
    case = reducer.failure.case
    floats = (np.abs(x, dtype=np.float64) for x in arrays_of(case) if x.dtype.kind == "f")
    peak = max((np.fmax.reduce(x, None, initial=0) for x in floats), default=0)
    limits = (x for x in (LARGEST, 1e5, 1e10, 1e38) if x < peak)
    any(reducer.offer(with_elements(case, functools.partial(_clipped, x))) for x in limits)


def shorten_dims(reducer: Reducer, deadline: float) -> bool:
    """Cut dims short, each cut from the last one accepted. Gives whether it finished in time."""
    case, rejected = reducer.failure.case, set[object]()
    while True:
        for key, smaller in with_shorter_dims(case, rejected):
            if time.monotonic() > deadline:
                return False
            if is_valid(smaller) and reducer.offer(smaller):
                case = smaller
                break
            rejected.add(key)
        else:
            return True

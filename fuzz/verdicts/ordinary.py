"""Tells the data that models have from the data that only a fuzzer would give them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import StrEnum

import numpy as np

from texeltwin.formats.case import Case
from texeltwin.reference.dtypes import Array
from texeltwin.reference.graph import Node
from texeltwin.reference.ops import OPS
from texeltwin.reference.strides import arranged, arrangement

# The range of an ordinary float that is not zero. An integer or a result may reach further.
_SMALLEST, LARGEST, _LARGEST_RESULT = 2.0**-14, 1024.0, 2.0**20


class Data(StrEnum):
    ORDINARY = "ordinary"
    EXTREME = "extreme"
    NOT_FINITE = "not finite"


def is_unusual(x: Array) -> Array:
    """Which elements are NaN, infinite or of an extreme magnitude."""
    size = np.abs(x.astype(np.float64))
    if x.dtype.kind != "f":
        return np.asarray(size > _LARGEST_RESULT)
    return np.asarray(~(size <= LARGEST) | ((size > 0) & (size < _SMALLEST)))


def arrays_of(case: Case) -> Iterator[Array]:
    """The case's constants, its inputs, and the plain numbers in its nodes."""
    yield from case.graph.arrays.values()
    yield from (x for step in case.steps for x in step or () if isinstance(x, np.ndarray))
    operands = (x for node in case.graph.tensor_nodes for x in node.inputs)
    yield from (np.asarray(x) for x in operands if isinstance(x, int | float))


def data_of(case: Case, expected: float | None) -> Data:
    """How unusual the case's data is, or else the true value of its first wrong element."""
    arrays, result = list(arrays_of(case)), abs(expected or 0)
    if not (np.isfinite(result) and all(np.isfinite(x).all() for x in arrays)):
        return Data.NOT_FINITE
    # A few tiny weights are in every model.
    is_extreme = any(
        100 * np.count_nonzero(is_unusual(x)) > x.size or (abs(x[is_unusual(x)]) > 1).any()
        for x in arrays
    )
    return Data.EXTREME if is_extreme or result > _LARGEST_RESULT else Data.ORDINARY


def with_elements(case: Case, change: Callable[[Array], Array]) -> Case:
    """The case with `change` applied to `arrays_of`. It must keep shapes and dtypes."""

    def changed(node: Node) -> Node:
        inputs = (
            change(np.asarray(x)).item() if isinstance(x, int | float) else x for x in node.inputs
        )
        return replace(node, inputs=tuple(inputs)) if node.op in OPS else node

    graph = replace(
        case.graph,
        nodes=tuple(map(changed, case.graph.nodes)),
        constants={name: change(x) for name, x in case.graph.constants.items()},
        states=tuple(replace(x, start=change(x.start)) for x in case.graph.states),
    )
    steps = (
        step and [x if isinstance(x, int) else arranged(change(x), arrangement(x)) for x in step]
        for step in case.steps
    )
    return Case(graph, case.options, tuple(steps))


def with_small_numbers(x: Array, where: Array) -> Array:
    """x with 1 to 5 in these places. They differ, so that a wrong index still shows."""
    others = (1 + np.arange(x.size).reshape(x.shape) % 5) * np.where(x < 0, -1, 1)
    return np.where(where, others.astype(x.dtype), x)


def made_ordinary(case: Case) -> Case:
    return with_elements(case, lambda x: with_small_numbers(x, is_unusual(x)))

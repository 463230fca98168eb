"""Runs a graph in NumPy, for its values alone or for its values with their bounds."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from texeltwin.reference.dtypes import FLOATS, Array, Scalar, narrow, widen
from texeltwin.reference.errors import DataError
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.graph import Graph, Metas, Node
from texeltwin.reference.op import Sharing
from texeltwin.reference.ops import INTEGER_OPS

# Gives a node's result, from the run's shapes and values.
type Step[T] = Callable[[Node, Metas, Values[T]], T]
Estimates = dict[str, Estimate]
# A run's outputs, and the state that follows it.
Expected = tuple[list[Estimate], Estimates]


def literal(number: Scalar, dtype: str) -> Array:
    """A plain number as an operand. Beside fp16 tensors it keeps fp32 precision, as in PyTorch."""
    return narrow(np.asarray(number), "float32" if dtype in FLOATS else dtype)


def _operands[T](
    node: Node, metas: Metas, values: Mapping[str, T], wrap: Callable[[Array], T]
) -> list[T | None]:
    def operand(x: Any) -> T | None:
        if isinstance(x, str):
            if not isinstance(metas[x], int):
                return values[x]
            x = metas[x]
        return None if x is None else wrap(literal(x, node.working_dtype(metas)))

    return [operand(x) for x in node.inputs]


def evaluate(node: Node, metas: Metas, values: Mapping[str, Array]) -> Array:
    """The node's result, computed in float64 and stored in its dtype."""
    op = node.definition
    operands = _operands(node, metas, values, np.asarray)
    if not op.moves:
        operands = [x if x is None else widen(x) for x in operands]
    try:
        with np.errstate(all="ignore"):
            result = op.value(*operands, **node.attrs_in(metas))
    except DataError as error:
        raise DataError(f"{node.label}: {error}") from None
    return narrow(result, metas[node.output].dtype)


def estimate(node: Node, metas: Metas, values: Mapping[str, Estimate]) -> Estimate:
    """The node's true result, and how far a correct device may be from it."""
    operands = _operands(node, metas, values, Estimate.exact)
    with np.errstate(all="ignore"):
        return node.definition.estimate(metas[node.output].dtype, *operands, **node.attrs_in(metas))


def sharing(
    node: Node, metas: Metas, values: Mapping[str, Estimate], result: Array
) -> Sharing | None:
    rule = node.definition.sharing
    operands = _operands(node, metas, values, Estimate.exact)
    with np.errstate(all="ignore"):
        return rule(result, *operands, **node.attrs_in(metas)) if rule else None


class Values[T](dict[str, T]):
    """The values of one run. Inputs and constants are wrapped only when a node reads them.

    A state that is not in `state` has its start value.
    """

    def __init__(
        self,
        graph: Graph,
        arguments: Sequence[Any],
        wrap: Callable[[Array], T],
        state: Mapping[str, T] = {},
    ) -> None:
        super().__init__(state)
        self._given = graph.arrays | {x.name: a for x, a in zip(graph.inputs, arguments)}
        self._wrap = wrap

    def __missing__(self, name: str) -> T:
        self[name] = value = self._wrap(self._given[name])
        return value


def trace[T](graph: Graph, metas: Metas, values: Values[T], step: Step[T]) -> Iterator[Node]:
    """Apply `step` to each node, and yield it before the values that die there are dropped."""
    for node, dying in zip(graph.nodes, graph.last_uses):
        if node.op not in INTEGER_OPS:
            values[node.output] = step(node, metas, values)
            yield node
        for name in dying:
            values.pop(name, None)


def walk[T](
    graph: Graph, metas: Metas, values: Values[T], step: Step[T]
) -> tuple[list[T], dict[str, T]]:
    """Apply `step` to every node. Gives the outputs and the next state."""
    deque(trace(graph, metas, values, step), 0)
    return [values[x] for x in graph.outputs], {s.name: values[s.next] for s in graph.states}


def traced_runs(
    graph: Graph, runs: Sequence[Sequence[Any]]
) -> Iterator[tuple[Metas, Values[Array], Iterator[Node]]]:
    """Each run's shapes, live values and `trace`. Use that up before taking the next run."""
    state: dict[str, Array] = {}
    for arguments in runs:
        metas, values = graph.infer(arguments), Values(graph, arguments, np.asarray, state)
        yield metas, values, trace(graph, metas, values, evaluate)
        state = {x.name: values[x.next] for x in graph.states}


def run(
    graph: Graph, arguments: Sequence[Any], state: Mapping[str, Array] = {}
) -> tuple[list[Array], dict[str, Array]]:
    """One run's outputs and next state. Either may be a view of an argument or of a constant."""
    return walk(
        graph, graph.infer(arguments), Values(graph, arguments, np.asarray, state), evaluate
    )


def run_with_bounds(
    graph: Graph,
    arguments: Sequence[Any],
    state: Mapping[str, Estimate] = {},
    metas: Metas | None = None,
    step: Step[Estimate] = estimate,
) -> Expected:
    """As `run`, with each value's bound. `step` may put a backend's results in their place."""
    values = Values(graph, arguments, Estimate.exact, state)
    return walk(graph, metas or graph.infer(arguments), values, step)

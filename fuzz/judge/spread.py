"""How far rounding moves a deep graph's outputs, from reference runs in which it is simulated.

Bounds take the worst case at every node, and so accept anything after a few layers. Real errors
partly cancel. This is the judge's one limit that is measured, and not derived (docs/bounds.md).
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from texeltwin.reference.arithmetic import Arithmetic
from texeltwin.reference.dtypes import FLOATS, Array, dtype_of, narrow, widen
from texeltwin.reference.errors import DataError
from texeltwin.reference.estimate import FORMATS, ULP, Estimate, finite_size, unjudged_where
from texeltwin.reference.graph import Graph, Metas, Node
from texeltwin.reference.interpreter import Values, estimate, evaluate, walk
from texeltwin.reference.op import distance
from texeltwin.reference.protocol import Arguments

_RUNS = 3
# An output may be this many times as far off as the worst element of the worst run.
MARGIN = 16


class Spread(NamedTuple):
    """One value, as the reference has it and as each run with simulated rounding does."""

    true: Array
    runs: Sequence[Array]
    # Rounding may have tipped a comparison or the like, which a few runs would seldom show.
    may_jump: bool = False

    @classmethod
    def exact(cls, array: Array) -> "Spread":
        return cls(array, [array] * _RUNS)

    def allowed(self, *others: Array) -> Estimate:
        """How far a right result may be from the true one. `others` are more runs to count in."""
        if all(x is self.true for x in self.runs):
            given = Estimate.exact(self.true)
            return given._replace(error=unjudged_where(np.bool(self.may_jump), given.error))
        with np.errstate(all="ignore"):
            gaps = np.max([distance(x, self.true) for x in (*self.runs, *others)], 0)
        worst = gaps.max(initial=0, where=np.isfinite(gaps))
        error = unjudged_where(np.isinf(gaps) | self.may_jump, np.full(gaps.shape, MARGIN * worst))
        if self.true.dtype.kind == "f":
            is_near_overflow = finite_size(self.true) + error > np.finfo(self.true.dtype).max
            error = unjudged_where(is_near_overflow, error)
        return Estimate(widen(self.true), error)


def _noise(own: Estimate, terms: int, dtype: str, is_loose: bool) -> Array:
    """The usual rounding error of a sequential sum, which is the worst order, once stored."""
    size, (ulp, tiny, _) = finite_size(own.value), FORMATS[dtype]
    # The bound overstates the errors of operands less than it does those of partial sums.
    usual = (
        own.error / (terms**0.5 if is_loose else terms)
        + size * (ulp + ULP * terms**0.5 / 4)
        + size * (size < tiny)
    )
    return np.asarray(np.where(np.isfinite(own.error), np.minimum(usual, own.error), 0.0))


def _simulated(
    node: Node,
    metas: Metas,
    values: Values[Spread],
    rng: np.random.Generator,
    arithmetic: Arithmetic,
) -> Spread:
    operands = {x: values[x] for x in node.needs if not isinstance(metas[x], int)}
    op, dtype = node.definition, metas[node.output].dtype
    may_jump = any(x.may_jump for x in operands.values())
    true = evaluate(node, metas, {name: x.true for name, x in operands.items()})
    is_exact = all(run is x.true for x in operands.values() for run in x.runs)
    if op.moves and is_exact:
        return Spread(true, [true] * _RUNS, may_jump)
    if op.jumps or dtype not in FLOATS:
        reach = estimate(node, metas, {name: x.allowed() for name, x in operands.items()})
        may_jump |= bool((reach.error >= 1).any())
    try:
        runs = [
            evaluate(node, metas, {name: x.runs[i] for name, x in operands.items()})
            for i in range(_RUNS)
        ]
    except DataError:
        return Spread(true, [true] * _RUNS, may_jump=True)
    if op.moves or dtype not in FLOATS:
        return Spread(true, runs, may_jump)
    own = arithmetic.estimate(
        node, metas, {name: Estimate.exact(x.true) for name, x in operands.items()}
    )
    noise = _noise(own, node.terms(metas), dtype, arithmetic.loosens(node.op))
    # The first run always rounds toward zero, as some devices do. Such errors do not cancel.
    pushes = [-np.sign(own.value) / 2, *(rng.uniform(-1, 1, noise.shape) for _ in runs[1:])]
    runs = [narrow(x + np.nan_to_num(push) * noise, dtype) for x, push in zip(runs, pushes)]
    return Spread(true, runs, may_jump or bool((own.error == np.inf).any()))


def spreads(
    graph: Graph,
    steps: Sequence[Arguments | None],
    arithmetic: Arithmetic = Arithmetic(),
    rounds_weights: bool = False,
) -> Iterator[list[Spread]]:
    """The outputs of each run among these steps, in which None resets the state.

    `rounds_weights` says that the weights are themselves results, as an exporter's folded ones are.
    """
    rng = np.random.default_rng(0)
    step = functools.partial(_simulated, rng=rng, arithmetic=arithmetic)
    weights = {id(x) for x in graph.constants.values() if rounds_weights and x.dtype.kind == "f"}

    def given(x: Array) -> Spread:
        if id(x) not in weights:
            return Spread.exact(x)
        ulp = FORMATS[dtype_of(x)][0]
        pushes = (rng.random(x.shape, np.float32) * (2 * ulp) - ulp for _ in range(_RUNS))
        return Spread(x, [narrow(x + finite_size(x) * push, dtype_of(x)) for push in pushes])

    state: dict[str, Spread] = {}
    for arguments in steps:
        if arguments is None:
            state = {}
            continue
        values = Values(graph, arguments, given, state)
        outputs, state = walk(graph, graph.infer(arguments), values, step)
        yield outputs

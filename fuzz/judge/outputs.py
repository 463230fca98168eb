"""Judges the outputs of undisturbed runs, where no observed run gives the bits that they must have.

They are held to bounds carried through the graph from its inputs. In a deep graph those are too
wide, so each node is then judged by itself, and the outputs against simulated rounding.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from texeltwin.formats.case import Case
from texeltwin.fuzz.judge.comparison import Comparer, require_within
from texeltwin.fuzz.judge.intermediates import judge_intermediates
from texeltwin.fuzz.judge.spread import MARGIN, spreads
from texeltwin.fuzz.judge.under_test import Build, ProgramUnderTest
from texeltwin.fuzz.verdicts.sharpness import shows_precision
from texeltwin.reference.dtypes import Array
from texeltwin.reference.errors import UnsupportedError
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.graph import Graph, Metas, Node
from texeltwin.reference.interpreter import Estimates, Values, run_with_bounds
from texeltwin.reference.protocol import Arguments

# Rounding can add up to this share of an output's scale in a deep fp16 model.
_DEEP_DRIFT = 0.1
_PAST_SPREAD = f"are over {MARGIN} times as far off as simulated rounding put any"


class _Run(NamedTuple):
    """An undisturbed run whose outputs are within the carried bounds."""

    step: int
    metas: Metas
    outputs: list[Array]
    carried: list[Estimate]
    # The outputs of another run on the same inputs, in which every node was judged.
    judged: Sequence[Array]

    @property
    def equals_judged(self) -> bool:
        pairs = zip(self.outputs, self.judged)
        return bool(self.judged) and all(np.array_equal(*x, equal_nan=True) for x in pairs)


def computed_nodes(graph: Graph) -> list[Node]:
    """The nodes that do arithmetic, and do not only move elements."""
    return [x for x in graph.tensor_nodes if not x.definition.moves]


class OutputJudge:
    def __init__(self, case: Case, comparer: Comparer) -> None:
        self._graph, self._options, self._comparer = case.graph, case.options, comparer
        self._runs: list[_Run] = []

    def run(
        self,
        program: ProgramUnderTest,
        arguments: Arguments,
        metas: Metas,
        state: Estimates,
        judged: Sequence[Array] = (),
    ) -> Estimates:
        """Run once, hold the outputs to the carried bounds, and give the next state."""
        graph, comparer, names = self._graph, self._comparer, set(self._graph.outputs)
        makers: dict[str, tuple[Node, Estimates]] = {}

        def carry(node: Node, metas: Metas, values: Values[Estimate]) -> Estimate:
            expected = comparer.arithmetic.estimate(node, metas, values)
            if node.output in names:
                makers[node.output] = node, {x: values[x] for x in node.needs if x in values}
            return expected

        carried, state = run_with_bounds(graph, arguments, state, metas, carry)
        outputs = program.run(arguments)
        message = "are outside the bounds carried through the graph"
        comparer.require_outputs(outputs, carried, metas, message)
        for name, got, expected in zip(graph.outputs, outputs, carried):
            if name in makers and all(x.given for x in makers[name][1].values()):
                node, operands = makers[name]
                comparer.require_agreement(
                    node, metas, operands, got, expected, comparer.blame_output(name)
                )
                comparer.note_share(node, operands, got, expected)
        self._runs.append(_Run(comparer.step, metas, outputs, carried, judged))
        return state

    def _judge_nodes(self, steps: Sequence[Arguments | None], build: Build) -> None:
        """If the backend declines to output its intermediates, the runs stay without `judged`."""
        comparer, scores, runs = self._comparer, dict(self._comparer.verdict.scores), []
        judged = judge_intermediates(self._graph, self._options, steps, build, comparer)
        try:
            for run in self._runs:
                comparer.step = run.step
                runs.append(run._replace(judged=next(judged)))
            next(judged, None)
            self._runs = runs
        except UnsupportedError:
            comparer.verdict.scores = scores

    def finish(self, steps: Sequence[Arguments | None], build: Build) -> None:
        """Score the runs of these steps, with narrower limits where the carried ones are wide."""
        graph, comparer, computed = self._graph, self._comparer, computed_nodes(self._graph)
        is_deep = len(computed) > 1 and not all(
            shows_precision(x, run.metas[name].dtype)
            for run in self._runs
            for name, x in zip(graph.outputs, run.carried)
        )
        # A user's file is opened even if it is shallow, so that each of its calls gets a row.
        if bool(graph.file.intermediates) if graph.file else is_deep and not comparer.is_observed:
            self._judge_nodes(steps, build)
        needs_spread = is_deep and not all(run.equals_judged for run in self._runs)
        simulated = spreads(graph, steps, comparer.arithmetic)
        for run in self._runs:
            comparer.step = run.step
            terms = max((x.terms(run.metas) for x in computed), default=1)
            outputs = zip(graph.outputs, run.outputs, run.carried)
            if needs_spread:
                for i, ((name, got, carried), spread) in enumerate(zip(outputs, next(simulated))):
                    allowed = spread.allowed(*run.judged[i : i + 1])
                    require_within(got, allowed, _PAST_SPREAD, comparer.blame_output(name))
                    best = carried._replace(error=np.minimum(carried.error, allowed.error))
                    comparer.count(f"output {i}", got, best, terms=1, near=_DEEP_DRIFT)
            elif not run.judged:
                for name, got, carried in outputs:
                    comparer.count(name, got, carried, terms)

"""The runs of one case on one build, and the judging of their outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from texeltwin.formats.case import Case
from texeltwin.fuzz.judge.barriers import faulty_commands
from texeltwin.fuzz.judge.comparison import (
    Comparer,
    Listener,
    require_agreement,
    require_form,
    require_within,
)
from texeltwin.fuzz.judge.intermediates import judge_opened
from texeltwin.fuzz.judge.observed import Observer
from texeltwin.fuzz.judge.placement import require_as_asked
from texeltwin.fuzz.judge.spread import MARGIN, spreads
from texeltwin.fuzz.judge.subject import Build, RefusedError, Subject
from texeltwin.fuzz.verdicts.findings import Finding, FoundError, Verdict
from texeltwin.fuzz.verdicts.sharpness import shows_precision
from texeltwin.reference.dtypes import Array
from texeltwin.reference.errors import (
    DataError,
    UnsupportedError,
)
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.graph import Graph, Metas, Node
from texeltwin.reference.interpreter import Expected, Values, estimate, start_of, walk
from texeltwin.reference.op import Meta
from texeltwin.reference.ops import OPS
from texeltwin.reference.protocol import Arguments
from texeltwin.reference.strides import arranged, arrangement

# Rounding can add up to this share of an output's scale in a deep fp16 model.
_DEEP_DRIFT = 0.1
_PAST_SPREAD = f"are over {MARGIN} times as far off as simulated rounding put any"


class _Run(NamedTuple):
    """An undisturbed run whose outputs are within the bounds carried from the graph's inputs."""

    step: int
    metas: Metas
    outputs: list[Array]
    carried: list[Estimate]
    # The outputs of a run whose every node was judged.
    judged: Sequence[Array] = ()


def _resizes(before: Metas, after: Metas) -> Iterator[str]:
    sizes = [
        pair
        for name, x in after.items()
        if isinstance(x, Meta)
        for pair in zip(before[name].shape, x.shape)
    ]
    if any(new < old for old, new in sizes):
        yield "resize shrink"
    if any(new > old for old, new in sizes):
        yield "resize regrow"


def _other_data(case: Case, arguments: Arguments) -> Arguments:
    """The same values in reverse, so that an answer kept from the last run is wrong."""
    read = {node.inputs[0] for node in case.graph.nodes if node.op == "item"}
    return [
        a if isinstance(a, int) or x.name in read else arranged(np.flip(a), arrangement(a))
        for x, a in zip(case.graph.inputs, arguments)
    ]


class Trial:
    """One case on one backend."""

    def __init__(self, case: Case, build: Build, listener: Listener | None = None) -> None:
        self.case, self._graph, self.build = case, case.graph, build
        self.verdict, self.step = Verdict(), 0
        self._tally, self._asked = self.verdict.tally, len(case.steps)
        self._comparer = Comparer(case.graph, self.verdict, listener)
        self.observer: Observer | None = None
        self._state = start_of(case.graph)
        self._runs: list[_Run] = []
        # Every step but those with invalid data, and the shapes of the runs among them.
        self._valid: list[Arguments | None] = []
        self.shapes: list[Metas] = []

    def _values(self, arguments: Arguments) -> Values[Estimate]:
        values = Values(self._graph, arguments, Estimate.exact)
        values.update(self._state)
        return values

    def _blame(self, name: str) -> dict[str, Any]:
        return {"op": "output", "value": name} if self.observer else self._comparer.blame(name)

    def _require_outputs(
        self, outputs: Sequence[Array], expected: Sequence[Estimate], metas: Metas, message: str
    ) -> None:
        require_form(outputs, self._graph, metas, self._blame)
        for name, got, want in zip(self._graph.outputs, outputs, expected):
            require_within(got, want, message, self._blame(name))

    def _carry(self, subject: Subject, arguments: Arguments, metas: Metas) -> _Run:
        """Run undisturbed, and hold the outputs to bounds carried from the inputs."""
        last: dict[str, tuple[Node, dict[str, Estimate]]] = {}
        names = set(self._graph.outputs)

        def step(node: Node, metas: Metas, values: Values[Estimate]) -> Estimate:
            expected = estimate(node, metas, values)
            if node.output in names:
                last[node.output] = node, {x: values[x] for x in node.needs if x in values}
            return expected

        carried, state = walk(self._graph, metas, self._values(arguments), step)
        outputs, self._state = subject.run(arguments), state
        message = "are outside the bounds carried through the graph"
        self._require_outputs(outputs, carried, metas, message)
        for name, got, expected in zip(self._graph.outputs, outputs, carried):
            if name in last and all(x.given for x in last[name][1].values()):
                node, operands = last[name]
                require_agreement(node, metas, operands, got, expected, self._blame(name))
                self._comparer.note_share(node, operands, got, expected)
        return _Run(self.step, metas, outputs, carried)

    def _observe(self, subject: Subject, arguments: Arguments, metas: Metas) -> None:
        assert self.observer
        message = "differ from the observed run: suspect a download, memory reuse or a race"
        # First where it can be, so that it does not find the right values left in memory.
        runs = [subject.run(arguments)] if subject.repeatable and not self._graph.states else []
        observations, values = subject.observe(arguments), self._values(arguments)
        judged: Expected = self.observer.judge(observations, arguments, metas, values)
        if subject.repeatable:
            # A case of one run is run once more, for a backend that goes wrong from its second.
            runs += [subject.run(arguments)] if not runs or len(self.case.steps) == 1 else []
            for outputs in runs:
                self._require_outputs(outputs, judged[0], metas, message)
            self._state = judged[1]
        else:
            run = self._carry(subject, arguments, metas)
            self._runs.append(run._replace(judged=[x.value for x in judged[0]]))
        if finding := faulty_commands(subject.commands(), self.case.options.limits):
            raise FoundError(finding)

    def _invalid(self, arguments: Arguments, metas: Metas) -> DataError | None:
        try:
            walk(self._graph, metas, self._values(arguments), estimate)
        except DataError as error:
            return error
        return None

    def _run(self, subject: Subject, arguments: Arguments, metas: Metas) -> None:
        self._comparer.counts = self.step < self._asked
        self._tally.executions += self._comparer.counts
        try:
            if self.observer:
                self._observe(subject, arguments, metas)
            else:
                self._runs.append(self._carry(subject, arguments, metas))
                self._tally.coverage.update(f"op {node.op}" for node in self._graph.nodes)
        except (DataError, RefusedError):
            if not (expected := self._invalid(arguments, metas)):
                raise
            if not self._comparer.counts:  # Our own data must not make a finding of this.
                return
            self._tally.coverage["invalid data"] += 1
            try:
                subject.run(arguments)
            except RefusedError:
                return
            message = f"it gave a result where PyTorch raises: {expected}"
            raise FoundError(Finding("wrong value", message, op="invalid data")) from None
        self._valid.append(arguments)
        self.shapes.append(metas)

    def _run_again(self, subject: Subject) -> None:
        """Add a second run to a case that has only one."""
        first, steps = next(x for x in self._valid if x is not None), self.case.steps
        self.step = self._asked
        for arguments in (_other_data(self.case, first), first):
            if len(self.shapes) == 1:  # Unless the other data turned out to be valid.
                self.case = replace(self.case, steps=(*steps, arguments))
                self._run(subject, arguments, self._graph.infer(arguments))

    def run_steps(self, is_probe: bool = False) -> None:
        graph, metas = self._graph, self._graph.bounds
        with Subject(self.build, graph, self.case.options) as subject:
            self.build = subject.build_piece
            self._tally.device_faults.update(subject.device_faults)
            if subject.is_observable and not is_probe:
                self.observer = Observer(self.case, self._comparer, subject.copied)
                self.observer.check_constants(subject.prepacked())
            for name in (x for x in subject.layouts if x in graph.bounds):
                require_as_asked(name, subject.layouts[name], graph, self.case.options)
            self.verdict.shows_layouts = bool(subject.is_observable or subject.layouts)
            for step, arguments in enumerate(self.case.steps):
                self.step = step
                if arguments is None:
                    subject.reset()
                    self._state = start_of(graph)
                    self._valid.append(None)
                    continue
                before, metas = metas, graph.infer(arguments)
                self._tally.coverage.update(_resizes(before, metas))
                self._run(subject, arguments, metas)
            is_repeated = self.observer and len(self.case.steps) == 1 and not graph.states
            if len(self.shapes) == 1 and not (is_probe or (is_repeated and subject.repeatable)):
                self._run_again(subject)

    def _open(self) -> None:
        """If the backend declines the opened graph, the spread has to do without it."""
        comparer, scores = self._comparer, dict(self.verdict.scores)
        judged = judge_opened(self._graph, self.case.options, self._valid, self.build, comparer)
        runs = []
        try:
            for run in self._runs:
                self.step, comparer.counts = run.step, run.step < self._asked
                runs.append(run._replace(judged=next(judged)))
            next(judged, None)
            self._runs = runs
        except UnsupportedError:
            self.verdict.scores = scores

    def judge_outputs(self) -> None:
        """Where the carried bounds say too little, hold the outputs to something narrower."""
        graph, comparer, computed = self._graph, self._comparer, computed_nodes(self._graph)
        is_deep = len(computed) > 1 and not all(
            shows_precision(x, run.metas[name].dtype)
            for run in self._runs
            for name, x in zip(graph.outputs, run.carried)
        )
        if is_deep and not self.observer:
            self._open()
        differ = is_deep and not all(
            run.judged and all(map(_equal, run.outputs, run.judged)) for run in self._runs
        )
        simulated = spreads(graph, self._valid)
        for run in self._runs:
            self.step, comparer.counts = run.step, run.step < self._asked
            terms = max((x.terms(run.metas) for x in computed), default=1)
            outputs = zip(graph.outputs, run.outputs, run.carried)
            if differ:
                for i, ((name, got, carried), spread) in enumerate(zip(outputs, next(simulated))):
                    allowed = spread.allowed(*run.judged[i : i + 1])
                    require_within(got, allowed, _PAST_SPREAD, self._blame(name))
                    best = carried._replace(error=np.minimum(carried.error, allowed.error))
                    comparer.count(f"output {i}", got, best, terms=1, near=_DEEP_DRIFT)
            elif not run.judged:
                for name, got, carried in outputs:
                    comparer.count(name, got, carried, terms)


def computed_nodes(graph: Graph) -> list[Node]:
    return [x for x in graph.nodes if x.op in OPS and not OPS[x.op].moves]


def _equal(a: Array, b: Array) -> bool:
    return np.array_equal(a, b, equal_nan=True)

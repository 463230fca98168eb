"""Runs the steps of one case on one build, and hands each run to whatever can judge it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from texeltwin.formats.case import Case
from texeltwin.fuzz.judge.comparison import Comparer, Listener
from texeltwin.fuzz.judge.observed import Observer
from texeltwin.fuzz.judge.outputs import OutputJudge
from texeltwin.fuzz.judge.placement import require_as_asked
from texeltwin.fuzz.judge.under_test import Build, ProgramUnderTest, RefusedError
from texeltwin.fuzz.verdicts.finding import Finding, FoundError, Kind
from texeltwin.reference.arithmetic import Arithmetic
from texeltwin.reference.errors import DataError
from texeltwin.reference.graph import Metas
from texeltwin.reference.interpreter import Estimates, run_with_bounds
from texeltwin.reference.op import Meta
from texeltwin.reference.protocol import Arguments
from texeltwin.reference.strides import arranged, arrangement


def _resizes(before: Metas, after: Metas) -> Iterator[str]:
    tensors = (name for name, x in after.items() if isinstance(x, Meta))
    sizes = [pair for name in tensors for pair in zip(before[name].shape, after[name].shape)]
    if any(new < old for old, new in sizes):
        yield "shrink"
    if any(new > old for old, new in sizes):
        yield "regrow"


def _reversed(case: Case, arguments: Arguments) -> Arguments:
    """The arguments with their elements reversed, so that an answer kept from a run is wrong."""
    read = {node.inputs[0] for node in case.graph.nodes if node.reads_data}
    return [
        a if isinstance(a, int) or x.name in read else arranged(np.flip(a), arrangement(a))
        for x, a in zip(case.graph.inputs, arguments)
    ]


class Trial:
    """One case on one backend. A fault raises FoundError."""

    def __init__(
        self, case: Case, build: Build, arithmetic: Arithmetic, listener: Listener | None = None
    ) -> None:
        self.case, self._graph, self.build = case, case.graph, build
        self.comparer = Comparer(case, arithmetic, listener)
        self._tally = self.comparer.verdict.tally
        self.outputs = OutputJudge(case, self.comparer)
        self.observer: Observer | None = None
        self._state: Estimates = {}
        # The steps whose data were valid, and the shapes of each run among them.
        self.valid_steps: list[Arguments | None] = []
        self.shapes: list[Metas] = []

    def _data_error(self, arguments: Arguments, metas: Metas) -> DataError | None:
        try:
            run_with_bounds(self._graph, arguments, self._state, metas)
        except DataError as error:
            return error
        return None

    def _require_refusal(
        self, program: ProgramUnderTest, arguments: Arguments, error: DataError
    ) -> None:
        self._tally.invalid_runs += 1
        try:
            program.run(arguments)
        except RefusedError:
            return
        message = f"it gave a result where PyTorch raises: {error}"
        raise FoundError(Finding(Kind.WRONG_VALUE, message, op="invalid data")) from None

    def _run(self, program: ProgramUnderTest, arguments: Arguments, metas: Metas) -> None:
        self._tally.executions += self.comparer.is_asked
        try:
            self._state = (self.observer or self.outputs).run(
                program, arguments, metas, self._state
            )
        except (DataError, RefusedError):
            if not (error := self._data_error(arguments, metas)):
                raise
            if self.comparer.is_asked:  # Data that the judge made up must not cause a finding.
                self._require_refusal(program, arguments, error)
            return
        if not self.observer:
            self._tally.coverage.ops.update(node.op for node in self._graph.nodes)
        self.valid_steps.append(arguments)
        self.shapes.append(metas)

    def _add_second_run(self, program: ProgramUnderTest) -> None:
        """Run on the data reversed or, if that is invalid, on the same data again."""
        first, steps = next(x for x in self.valid_steps if x is not None), self.case.steps
        self.comparer.step = len(steps)
        for arguments in (_reversed(self.case, first), first):
            if len(self.shapes) == 1:
                self.case = replace(self.case, steps=(*steps, arguments))
                self._run(program, arguments, self._graph.infer(arguments))

    def run_steps(self, is_probe: bool = False) -> None:
        """A probe's steps run just once each, and unobserved."""
        graph, metas, options = self._graph, self._graph.bounds, self.case.options
        with ProgramUnderTest(self.build, graph, options) as program:
            self.build = program.build_piece
            self._tally.device_faults.update(program.device_faults)
            if program.is_observable and not is_probe:
                self.observer = Observer(self.case, program, self.comparer, self.outputs)
                self.observer.check_constants(program.prepacked())
            for name in (x for x in program.layouts if x in graph.bounds):
                require_as_asked(name, program.layouts[name], graph, options)
            self.comparer.verdict.shows_layouts = bool(program.is_observable or program.layouts)
            for step, arguments in enumerate(self.case.steps):
                self.comparer.step = step
                if arguments is None:
                    program.reset()
                    self._state = {}
                    self.valid_steps.append(None)
                    continue
                before, metas = metas, graph.infer(arguments)
                self._tally.coverage.resizes.update(_resizes(before, metas))
                self._run(program, arguments, metas)
            ran_twice = program.repeatable and len(self.case.steps) == 1 and not graph.states
            if len(self.shapes) == 1 and not (is_probe or ran_twice):
                self._add_second_run(program)

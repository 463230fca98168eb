"""Runs a failing case again for its error map, in a child, so that a crash costs only the map."""

from collections.abc import Mapping
from contextlib import closing
from typing import ClassVar

import numpy as np

from texeltwin.formats.case import Case
from texeltwin.fuzz.error_map import ErrorMap, of_memory, of_values
from texeltwin.fuzz.findings import Finding
from texeltwin.fuzz.judge import judge
from texeltwin.fuzz.worker import Worker, serve
from texeltwin.reference.dtypes import Array
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.graph import Node
from texeltwin.reference.interpreter import Values, estimate, walk
from texeltwin.reference.prepack import prepack_conv
from texeltwin.reference.protocol import Backend, Observable, Observation, Program

_NOT_REPEATED = "the fault did not repeat on a second run"


def has_map(finding: Finding) -> bool:
    return finding.kind in ("wrong value", "wrong layout") and bool(finding.value)


class ErrorWorker(Worker):
    # A model's node may be large enough for every core.
    environment: ClassVar[Mapping[str, str]] = {}

    def error_map(self, case: Case) -> ErrorMap | str:
        """Or else why there is none."""
        self.send(case)
        answer: ErrorMap | Finding | str = self._receive(self._timeout)
        return (
            f"the backend {answer.kind} on a second run" if isinstance(answer, Finding) else answer
        )


def _stored(case: Case, program: Program, finding: Finding) -> ErrorMap | None:
    assert isinstance(program, Observable)
    graph, name = case.graph, finding.value
    if name in graph.constants:
        data, observations = graph.constants[name], program.prepacked()
    else:
        arguments = case.steps[finding.step] or ()
        data = np.asarray(arguments[[x.name for x in graph.inputs].index(name)])
        observations = program.observe(arguments)
    # One constant may be stored in several ways.
    for seen in (x for x in observations if x.name == name):
        if seen.prepacked:
            expected = prepack_conv(data if data.ndim == 4 else data[:, :, None], *seen.prepacked)
        else:
            expected = seen.layout.pack(data)
        found = of_memory(seen.memory, expected, seen.layout, seen.prepacked and data.shape)
        if found.first_wrong:
            return found
    return None


def _output(case: Case, program: Program, finding: Finding) -> ErrorMap | None:
    graph, position = case.graph, case.graph.outputs.index(finding.value)
    state = start = {x.name: Estimate.exact(x.start) for x in graph.states}
    for step, arguments in enumerate(case.steps[: finding.step + 1]):
        if arguments is None:
            program.reset()
            state = start
            continue
        values = Values(graph, arguments, Estimate.exact)
        values.update(state)
        expected, state = walk(graph, graph.infer(arguments), values, estimate)
        got = program.run(arguments)[position]
        if step == finding.step and not expected[position].accepts(got).all():
            return of_values(got, expected[position], None)
    return None


def _error_map(case: Case, backend: Backend) -> ErrorMap | str:
    heard: list[tuple[Array, Estimate, Observation]] = []

    def listen(node: Node, seen: Observation, got: Array, expected: Estimate) -> None:
        heard[:] = [(got, expected, seen)]

    finding = judge(case, backend, listen).finding
    if not (finding and has_map(finding)):
        return _NOT_REPEATED
    if finding.covers:  # The judge stopped at the result that it last told of.
        ((got, expected, seen),) = heard
        return of_values(got, expected, seen.layout)
    # It tells of no upload, prepack or output.
    with closing(backend.compile(case.graph, case.options)) as program:
        rerun = _stored if finding.kind == "wrong layout" else _output
        return rerun(case, program, finding) or _NOT_REPEATED


if __name__ == "__main__":
    serve(lambda case, backend, _: _error_map(case, backend))

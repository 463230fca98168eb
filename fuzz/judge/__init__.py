"""Runs a case on a backend and holds each result to the reference's bounds (docs/fuzzing.md).

Bounds widen with depth, so each node is judged on the inputs that it really had: by observing a
backend that shows its memory, and by opening a black box. An undisturbed run must then give the
same outputs, which tests downloads, memory reuse and races. Bounds also widen with the length of a
sum, so each long one is run again on probes.
"""

import contextlib
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace

from texeltwin.formats.case import Case
from texeltwin.fuzz.judge.comparison import (
    Listener,
)
from texeltwin.fuzz.judge.probes import pieces, probe_cases
from texeltwin.fuzz.judge.subject import Build
from texeltwin.fuzz.judge.trial import Trial, computed_nodes
from texeltwin.fuzz.verdicts.error_map import ErrorMap
from texeltwin.fuzz.verdicts.findings import Finding, FoundError, Verdict
from texeltwin.reference.errors import (
    LimitError,
    OracleError,
    ShaderError,
    UnsupportedError,
)
from texeltwin.reference.protocol import Backend, placements_of


class _ProbeError(Exception):
    """A probe has failed, in a trial of its own."""

    def __init__(self, trial: Trial, found: FoundError) -> None:
        self.trial, self.found = trial, found


def _run_probe(case: Case, labels: Sequence[str], build: Build) -> None:
    trial = Trial(case, build)
    try:
        trial.run_steps(is_probe=True)
    except FoundError as first:
        found, step = first, trial.step
    else:
        return
    # Judged in full, and alone if that will do, it gives the finding that a replay would.
    for steps in ([case.steps[step]], case.steps[: step + 1]):
        again = Trial(replace(case, steps=tuple(steps)), build)
        try:
            again.run_steps()
        except FoundError as repeated:
            trial, found = again, repeated
            break
    if found.finding.kind == "wrong value":
        message = f"{found.finding.message}, on a probe with {labels[step]}"
        found.finding = replace(found.finding, message=message)
    raise _ProbeError(trial, found)


def _probe(trial: Trial) -> None:
    case, verdict, probed = trial.case, trial.verdict, set[str]()
    for piece in pieces(case, trial.shapes, trial.observer.seen if trial.observer else None):
        with contextlib.suppress(UnsupportedError):  # Its elements then stay weakly judged.
            for probe, labels in probe_cases(piece, case):
                _run_probe(probe, labels, trial.build)
                verdict.tally.probes += len(probe.steps)
            probed.update(piece.results)
    if not trial.observer and [x.output for x in computed_nodes(case.graph)] == [*probed]:
        probed.update(case.graph.outputs)  # They only rearrange the one sum.
    for name in probed & verdict.scores.keys():
        verdict.scores[name] = verdict.scores[name].after_probes()


def _blame(verdict: Verdict, asked: Case, trial: Trial, finding: Finding) -> None:
    verdict.finding = replace(finding, step=trial.step)
    if trial.case.graph is not asked.graph or trial.step >= len(asked.steps) > 0:
        verdict.case = trial.case
    if trial.observer:
        verdict.placements = placements_of(trial.observer.seen.values())


def judge(
    case: Case,
    backend: Backend,
    listener: Listener | None = None,
    show: Callable[[ErrorMap], object] | None = None,
) -> Verdict:
    """The case's first fault, if it has one.

    If the fault is a tensor with wrong elements, `show` is given its map. It is an error for a
    shader not to compile, and for the reference to fail.
    """
    trial, found = Trial(case, backend.compile, listener), None
    verdict = trial.verdict
    try:
        trial.run_steps()
        trial.judge_outputs()
        _probe(trial)
    except FoundError as error:
        found = error
    except _ProbeError as error:
        trial, found = error.trial, error.found
    except UnsupportedError as error:
        return Verdict.declined(str(error), is_claimed=not isinstance(error, LimitError))
    except ShaderError:
        raise
    except Exception as error:
        raise OracleError(
            "the reference failed, which says nothing about the backend. "
            f"On this graph:\n{case.graph}\n{traceback.format_exc(-3)}"
        ) from error
    if found:
        _blame(verdict, case, trial, found.finding)
        if show and found.draw:
            show(found.draw())
    elif all(step is None for step in case.steps):
        return Verdict.declined("the case has no runs")
    verdict.tally.graphs, verdict.tally.nodes = 1, len(case.graph.nodes)
    for score in verdict.scores.values():
        verdict.tally.add(score)
    return verdict

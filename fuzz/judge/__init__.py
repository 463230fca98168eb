"""Runs a case on a backend and holds each result to the reference's bounds (docs/fuzzing.md).

Bounds widen with depth, so each node is judged on the inputs that it really had: from the memory of
a backend that can be observed, or as further outputs of one that cannot (a black box). An
undisturbed run must then give the same outputs, which tests downloads, memory reuse and races.
Bounds also widen with the length of a sum, so each long one is run again on data that narrows
them (probes).
"""

import contextlib
import functools
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace

from texeltwin.formats.case import Case
from texeltwin.fuzz.judge.comparison import Listener
from texeltwin.fuzz.judge.outputs import computed_nodes
from texeltwin.fuzz.judge.probes import file_pieces, pieces, probe_cases
from texeltwin.fuzz.judge.trial import Trial
from texeltwin.fuzz.verdicts.error_map import ErrorMap
from texeltwin.fuzz.verdicts.finding import Finding, FoundError, Kind
from texeltwin.fuzz.verdicts.ordinary import data_of
from texeltwin.fuzz.verdicts.sharpness import Score, error_size, slight_error
from texeltwin.fuzz.verdicts.verdict import Verdict
from texeltwin.reference.arithmetic import Arithmetic
from texeltwin.reference.errors import (
    LimitError,
    LinkError,
    OracleError,
    ShaderError,
    UnsupportedError,
)
from texeltwin.reference.protocol import Backend, placements_of

# A trial, and the fault that ended it.
_Failed = tuple[Trial, FoundError]


def _run_probe(case: Case, labels: Sequence[str], of: Trial) -> _Failed | None:
    trial = Trial(case, of.build, of.comparer.arithmetic)
    try:
        trial.run_steps(is_probe=True)
    except FoundError as first:
        found, step = first, trial.comparer.step
    else:
        return None
    # Judge the step again as a replay would, alone if it fails alone, so that both find the same.
    for steps in ([case.steps[step]], case.steps[: step + 1]):
        again = Trial(replace(case, steps=tuple(steps)), of.build, of.comparer.arithmetic)
        try:
            again.run_steps()
        except FoundError as repeated:
            trial, found = again, repeated
            break
    if found.finding.kind == Kind.WRONG_VALUE:
        message = f"{found.finding.message}, on a probe with {labels[step]}"
        found.finding = replace(found.finding, message=message)
    return trial, found


def _probe_long_sums(trial: Trial) -> _Failed | None:
    case, verdict, probed = trial.case, trial.comparer.verdict, set[str]()
    if case.graph.file:
        long = file_pieces(case.graph, trial.comparer.arithmetic)
    else:
        seen = trial.observer.seen if trial.observer else None
        long = pieces(case, trial.shapes, seen, trial.comparer.arithmetic)
    for piece in long:
        with contextlib.suppress(UnsupportedError):  # Its elements then stay weakly judged.
            for probe, labels in probe_cases(piece, case):
                if failed := _run_probe(probe, labels, trial):
                    return failed
                verdict.tally.probes += len(probe.steps)
            probed.update(piece.results)
    if not trial.observer and [x.output for x in computed_nodes(case.graph)] == [*probed]:
        probed.update(case.graph.outputs)  # The outputs only rearrange the one sum.
    for name in probed & verdict.scores.keys():
        verdict.scores[name] = verdict.scores[name].after_probes()
    return None


def _measured(found: FoundError, case: Case) -> Finding:
    """The finding, with the size of its error and the kind of data that shows it."""
    if not found.compared:
        return found.finding
    got, expected = found.compared
    error = error_size(got, expected, case.graph)
    is_slight = got.dtype.kind == "f" and error <= slight_error(case.graph)
    data = data_of(case, found.finding.expected)
    return replace(found.finding, error=error, is_slight=is_slight, data=data)


def _add_finding(verdict: Verdict, asked: Case, trial: Trial, found: FoundError) -> None:
    verdict.finding = replace(_measured(found, trial.case), step=trial.comparer.step)
    if trial.case.graph is not asked.graph or trial.comparer.step >= len(asked.steps) > 0:
        verdict.added_case = trial.case
    if trial.observer:
        verdict.placements = placements_of(trial.observer.seen.values())


def judge(
    case: Case,
    backend: Backend,
    listener: Listener | None = None,
    show: Callable[[ErrorMap], object] | None = None,
) -> Verdict:
    """Judge the case as far as its first fault.

    If the fault is a tensor with wrong elements, `show` is given its error map. A shader that does
    not compile, a dropped link and a reference that fails are errors, and not findings.
    """
    asked, arithmetic = case, getattr(backend, "arithmetic", Arithmetic())
    if case.graph.file and not getattr(backend, "runs_files", False):
        case = replace(case, graph=case.graph.with_file(None))
    trial, found = Trial(case, backend.compile, arithmetic, listener), None
    verdict = trial.comparer.verdict
    try:
        trial.run_steps()
        trial.outputs.finish(trial.valid_steps, trial.build)
        trial, found = _probe_long_sums(trial) or (trial, None)
    except FoundError as error:
        found = error
    except UnsupportedError as error:
        return Verdict.declined(str(error), is_claimed=not isinstance(error, LimitError))
    except (ShaderError, LinkError):
        raise
    except Exception as error:
        raise OracleError(
            "the reference failed, which says nothing about the backend. "
            f"On this graph:\n{case.graph}\n{traceback.format_exc(-3)}"
        ) from error
    if found:
        _add_finding(verdict, asked, trial, found)
        if show and found.error_map:
            show(found.error_map())
    elif all(step is None for step in case.steps):
        return Verdict.declined("the case has no runs")
    tally, total = verdict.tally, functools.reduce(Score.plus, verdict.scores.values(), Score())
    tally.graphs, tally.nodes = 1, len(case.graph.nodes)
    tally.elements, tally.weak, tally.unjudged = total.elements, total.weak, total.unjudged
    return verdict

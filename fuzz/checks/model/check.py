"""Checks one model, and names the first node that goes wrong (docs/checking-a-model.md)."""

import hashlib
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from texeltwin.backends.registry import Target
from texeltwin.formats.arrays import converted
from texeltwin.formats.case import SUFFIX, Case, dumps
from texeltwin.fuzz.checks.model.drift import TOLERANCE, Drift, drift
from texeltwin.fuzz.checks.model.inputs import runs
from texeltwin.fuzz.checks.model.report import Report
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.child_process.smoke_test import require_started
from texeltwin.fuzz.reduce import passes
from texeltwin.fuzz.reduce.edits import cut_out
from texeltwin.fuzz.reduce.reducer import Reducer, any_failure, same_cause
from texeltwin.fuzz.verdicts.finding import OUTPUT, Finding
from texeltwin.fuzz.verdicts.sharpness import Score
from texeltwin.fuzz.verdicts.verdict import Failure, NodeResult, Verdict
from texeltwin.reference.errors import DataError, Error, UnsupportedError, require
from texeltwin.reference.files import write_atomically
from texeltwin.reference.graph import Graph
from texeltwin.reference.interpreter import traced_runs
from texeltwin.reference.op import Meta
from texeltwin.reference.ops import OPS
from texeltwin.reference.protocol import Arguments, Options
from texeltwin.reference.rewrite import in_precision

# For one call into the backend.
TIMEOUT = 300.0
# Called with the present activity, and the share of it that is done.
Progress = Callable[[str, float], object]


def check(
    graph: Graph,
    *inputs: Any,
    precision: str | None = None,
    keep_fp32: Sequence[str] = (),
    backend: str = "vulkan",
    storage: str | None = None,
    packed_dim: int | None = None,
    device: int | str | None = None,
    shaders: str | Path | None = None,
    out: str | Path | None = None,
    fp16_tolerance: float = TOLERANCE,
) -> Report:
    """Hold each node to the reference, on these inputs or else on generated ones.

    A dynamic graph also runs at its bound and at smaller shapes. The backend runs in a child
    process, so that a crash is one more finding. A failing case is saved in the folder `out`.
    An output that fp16 puts off by more than the share `fp16_tolerance` is a finding too.
    """
    if not isinstance(graph, Graph):
        raise Error(f"expected a graph from from_torch or load, not {type(graph).__name__}")
    require(isinstance(backend, str), "the backend runs in a child process, so give its name")
    return check_runs(
        graph,
        [converted(graph.inputs, inputs)] if inputs else [],
        Target(backend, device, Path(shaders) if shaders else None),
        Options(storage=storage, packed_dim=packed_dim),
        precision,
        Path(out) if out else None,
        fp16_tolerance=fp16_tolerance,
        keep_fp32=keep_fp32,
    )


def _keep_worst(rows: dict[Any, Drift], key: object, row: Drift) -> None:
    rows[key] = max(rows.get(key, row), row, key=lambda x: x.severity)


class _Check:
    def __init__(self, case: Case, child: ChildProcess, progress: Progress) -> None:
        self.case, self.child, self.progress = case, child, progress
        self.steps = [step for step in case.steps if step is not None]
        shapes = [[x if isinstance(x, int) else x.shape for x in step] for step in self.steps]
        self.report = Report(child.info.description, shapes)
        self._positions = {node.output: i for i, node in enumerate(case.graph.nodes, 1)}
        self._activity, self._step, self._position = "", 0, 0

    def _begin(self, activity: str) -> None:
        self._activity, self._step, self._position = activity, 0, 0
        self.progress(activity, 0)

    def _reached(self, name: str) -> None:
        position = self._positions[name]
        self._step += position <= self._position
        self._position = position
        done = self._step + position / len(self._positions)
        self.progress(self._activity, min(done / len(self.steps), 1))

    def _add(self, row: NodeResult) -> None:
        known = self.report.rows.setdefault(row.value, row)
        if row.wrong or (row.share or 0) > (known.share or 0):
            self.report.rows[row.value] = row
        self._reached(row.value)

    def _node_by_node(self, scores: dict[str, Score]) -> Failure | None:
        """Run each node alone, for when the backend crashed or would not show its intermediates."""
        self._begin("running each node alone")
        traced = enumerate(traced_runs(self.case.graph, self.steps))
        each = ((i, x, metas, values) for i, (metas, values, nodes) in traced for x in nodes)
        for step, node, metas, values in each:
            case = cut_out(self.case, [node], self.steps[step], known=(metas, values))
            verdict = self.child.judge(case)
            if verdict.unsupported:
                self.report.notes.append(f"{node.label} did not run alone: {verdict.unsupported}")
                continue
            failure, (shape, dtype) = verdict.failure(case), metas[node.output]
            self._add(NodeResult(node.output, (node.op,), node.origin, shape, dtype, bool(failure)))
            if failure:
                op, value = failure.finding.op or node.op, failure.finding.value or node.output
                return failure.with_finding(op=op, value=value, origin=node.origin, step=step)
            scores.setdefault(node.output, verdict.scores.get(node.output, Score()))
        return None

    def _require_valid(self, count: int, given: bool) -> None:
        """Raise on invalid inputs. The judge passes a backend that refuses them, unchecked."""
        try:
            for _, _, nodes in traced_runs(self.case.graph, self.steps[:count]):
                list(nodes)
        except DataError as error:
            advice = "" if given else ". These were generated: give real ones with --inputs"
            raise DataError(f"the inputs are invalid: {error}{advice}") from None

    def _locate(self, failure: Failure, scores: dict[str, Score]) -> Failure:
        """Cut the case down to the guilty nodes. For a black box, that may blame another node."""
        finding = failure.finding
        if finding.covers:
            self._begin("cutting the node out")
            passes.cut_to_blamed(reducer := Reducer(failure, same_cause(self.child.judge)))
            return reducer.failure._replace(finding=finding)
        if (finding.shader or not finding.value) and (alone := self._node_by_node(scores)):
            return alone
        self._begin("narrowing the fault down")
        passes.bisect_nodes(reducer := Reducer(failure, any_failure(self.child.judge)))
        return reducer.failure

    def _add_scores(self, verdict: Verdict, scores: Mapping[str, Score]) -> None:
        """Put the scores in the rows, and note whatever keeps the check from being a pass."""
        report, options = self.report, self.case.options
        rows = report.rows
        rows |= {name: rows[name].scored(x) for name, x in scores.items() if name in rows}
        labels = {node.output: node.label for node in self.case.graph.nodes}
        if unjudged := [labels.get(x, x) for x, score in scores.items() if not score.is_judged]:
            more = f" and {len(unjudged) - 1} more results" if unjudged[1:] else ""
            report.doubts.append(f"{unjudged[0]}{more} could not be judged")
        if (options.storage, options.packed_dim) != (None, None) and not verdict.shows_layouts:
            report.doubts.append("the backend does not show that it used the storage or packing")

    def judge(self, given: int) -> None:
        self._begin("comparing each node with the reference")
        report = self.report
        verdict = self.child.judge(self.case, self._add)
        require_started(self.child, verdict)
        if verdict.unsupported:
            raise UnsupportedError(verdict.unsupported)
        report.tally, scores = verdict.tally, dict(verdict.scores)
        report.notes += verdict.tally.device_notes
        if invalid := verdict.tally.invalid_runs:
            self._require_valid(max(given, 1), bool(given))
            report.notes.append(f"{invalid} runs were not checked: an index was out of range")
            self.steps = self.steps[: max(given, 1)]
        if failure := verdict.failure(self.case):
            self._report(self._locate(failure, scores), stopped=failure.case is self.case)
        elif not report.rows and (alone := self._node_by_node(scores)):
            self._report(alone, stopped=True)
        self._add_scores(verdict, scores)

    def _report(self, failure: Failure, stopped: bool) -> None:
        """Add a failure. `stopped` says that it cut a run of the model short, unlike a probe's."""
        report, (case, finding, _) = self.report, failure
        report.findings.append(finding)
        report.case = replace(case, note={"finding": str(finding)})
        if finding.value in report.rows and finding.op != OUTPUT:
            report.rows[finding.value] = replace(report.rows[finding.value], wrong=True)
        if stopped and finding.step == 0 and finding.op != OUTPUT:
            last = max((self._positions[name] for name in report.rows), default=0)
            report.unreached = [x.label for x in self.case.graph.nodes[last:] if x.op in OPS]

    def compare_with_fp32(self, source: Graph) -> None:
        self._begin("comparing fp16 with fp32")
        report, tolerance = self.report, self.report.fp16_tolerance
        findings: dict[tuple[str, str], Finding] = {}
        for x in drift(source, self.case.graph, self.steps, tolerance):
            if isinstance(x, Drift):
                _keep_worst(report.drift, x.value, x)
                self._reached(x.value)
                continue
            _keep_worst(report.output_drift, x.number, x.drift)
            if x.drift.lost:
                finding = x.finding(tolerance)
                findings.setdefault((finding.kind, finding.value), finding)
        report.findings += sorted(findings.values(), key=lambda x: self._positions.get(x.value, 0))


def check_runs(
    graph: Graph,
    given: Sequence[Arguments],
    target: Target,
    options: Options,
    precision: str | None = None,
    out: Path | None = None,
    timeout: float = TIMEOUT,
    progress: Progress = lambda activity, share: None,
    fp16_tolerance: float = TOLERANCE,
    keep_fp32: Sequence[str] = (),
) -> Report:
    require(
        isinstance(fp16_tolerance, numbers.Real) and fp16_tolerance >= 0,
        f"the fp16 tolerance must be a share such as {TOLERANCE}, not {fp16_tolerance!r}",
    )
    runnable = in_precision(graph, precision, keep_fp32)
    for arguments in given:
        runnable.infer(arguments)
    steps = runs(graph, given)
    require(steps, "no inputs that the model accepts could be generated: give some with --inputs")
    with ChildProcess(target, timeout, threads=True) as child:
        job = _Check(Case(runnable, replace(options, poison=True), tuple(steps)), child, progress)
        job.judge(len(given))
    report = job.report
    if out and report.case:
        data = dumps(report.case)
        name = f"{report.findings[0].op or 'model'}-{hashlib.sha256(data).hexdigest()[:8]}"
        report.path = out / f"{name}{SUFFIX}"
        write_atomically(report.path, data)
    report.fp16_tolerance = float(fp16_tolerance)
    if any(isinstance(x, Meta) and x.dtype == "float16" for x in runnable.bounds.values()):
        job.compare_with_fp32(graph)
    return report

"""Judges one model on one backend, and narrows its first fault down."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from texeltwin.formats.case import Case
from texeltwin.fuzz.checks.model.drift import Drift, drift
from texeltwin.fuzz.checks.model.report import Report
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.child_process.smoke_test import require_started
from texeltwin.fuzz.printable import one_line
from texeltwin.fuzz.reduce import passes
from texeltwin.fuzz.reduce.calls import is_refusal, narrow, unopened
from texeltwin.fuzz.reduce.edits import cut_out
from texeltwin.fuzz.reduce.reducer import Reducer, any_failure, same_cause
from texeltwin.fuzz.verdicts.finding import OUTPUT, Finding
from texeltwin.fuzz.verdicts.sharpness import Score
from texeltwin.fuzz.verdicts.verdict import Failure, NodeResult, Verdict
from texeltwin.reference.errors import DataError, UnsupportedError
from texeltwin.reference.graph import Graph
from texeltwin.reference.interpreter import traced_runs
from texeltwin.reference.ops import OPS

# Called with the present activity, and the share of it that is done.
Progress = Callable[[str, float], object]


def _keep_worst(rows: dict[Any, Drift], key: object, row: Drift) -> None:
    rows[key] = max(rows.get(key, row), row, key=lambda x: x.severity)


class Job:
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
        if self.case.graph.file:
            self._begin("narrowing the fault down to the file's own calls")
            return narrow(failure, self.child.judge)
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

    def _judge_graph(self) -> Verdict:
        verdict = self.child.judge(self.case, self._add)
        require_started(self.child, verdict)
        return verdict

    def _judge_file(self) -> Verdict:
        """A copy that we made may fail to run where the user's own file does not."""
        verdict = self.child.judge(self.case, self._add)
        if verdict.finding and is_refusal(verdict.finding):
            own = self.child.judge(replace(self.case, graph=unopened(self.case.graph)))
            if not own.finding:
                why = f"{verdict.finding.kind}: {one_line(verdict.finding.message)}"
                self.report.notes.append(
                    f"A copy of the file did not run, and is not judged. It {why}"
                )
                self.report.rows.clear()
                return own
        if self.report.rows:
            self.report.ran += ", and then a copy of it that also outputs each call's result"
        return verdict

    def judge(self, given: int) -> None:
        self._begin("comparing each node with the reference")
        report = self.report
        verdict = self._judge_file() if self.case.graph.file else self._judge_graph()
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
        elif not (report.rows or self.case.graph.file) and (alone := self._node_by_node(scores)):
            self._report(alone, stopped=True)
        self._add_scores(verdict, scores)

    def _report(self, failure: Failure, stopped: bool) -> None:
        """Add a failure. `stopped` says that it cut a run of the model short, unlike a probe's."""
        report, (case, finding, _) = self.report, failure
        report.findings.append(finding)
        report.case = failure.noted()
        # A call that was cut out of a file has other names for its values.
        own = (
            [k for k, x in report.rows.items() if x.origin == finding.origin]
            if case.graph.file
            else [finding.value]
        )
        for name in report.rows.keys() & own if finding.op != OUTPUT else ():
            report.rows[name] = replace(report.rows[name], wrong=True)
        if (
            stopped
            and finding.step == 0
            and finding.op != OUTPUT
            and (report.rows or not case.graph.file)
        ):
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

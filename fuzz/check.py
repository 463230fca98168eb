"""Checks one model, and names the first node that goes wrong (docs/checking-a-model.md)."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from texeltwin.backends.registry import Target
from texeltwin.formats.arrays import converted
from texeltwin.formats.case import SUFFIX, Case, dumps
from texeltwin.fuzz.check_inputs import runs
from texeltwin.fuzz.check_report import Drift, Report, Row
from texeltwin.fuzz.check_trace import Moment, drift, trace
from texeltwin.fuzz.check_worker import CheckWorker
from texeltwin.fuzz.findings import Verdict
from texeltwin.fuzz.reduce import Smallest
from texeltwin.reference.dtypes import dtype_of
from texeltwin.reference.errors import DataError, Error, UnsupportedError, require
from texeltwin.reference.files import write_atomically
from texeltwin.reference.graph import Graph
from texeltwin.reference.inputs import Input, IntInput
from texeltwin.reference.op import Meta
from texeltwin.reference.ops import OPS
from texeltwin.reference.protocol import Arguments, Options
from texeltwin.reference.rewrite import in_precision

# For one node, or for compiling the whole model.
TIMEOUT = 300.0
# Told what is going on, and what share of that is done.
Progress = Callable[[str, float], object]


def check(
    graph: Graph,
    *inputs: Any,
    precision: str | None = None,
    backend: str = "vulkan",
    storage: str | None = None,
    packed_dim: int | None = None,
    device: int | str | None = None,
    shaders: str | Path | None = None,
    out: str | Path | None = None,
) -> Report:
    """Hold each node to the reference, on these inputs or else on generated ones.

    A dynamic graph also runs at its bound and at smaller shapes. The backend runs in a child
    process, so that a crash is one more finding. A failing case is saved in the folder `out`.
    """
    if not isinstance(graph, Graph):
        raise Error(f"expected a graph from from_torch or load, not {type(graph).__name__}")
    return check_runs(
        graph,
        [converted(graph.inputs, inputs)] if inputs else [],
        Target(backend, device, Path(shaders) if shaders else None),
        Options(storage=storage, packed_dim=packed_dim),
        precision,
        Path(out) if out else None,
    )


def _alone(case: Case, moment: Moment) -> Case:
    """One node, fed with the reference's values."""
    graph, (_, node, metas, values) = case.graph, moment
    needs = dict.fromkeys(node.needs)
    constants = {name: graph.constants[name] for name in needs if name in graph.constants}
    data = {
        name: values[name].copy() if isinstance(metas[name], Meta) else metas[name]
        for name in needs
        if name not in constants
    }
    inputs = tuple(
        IntInput(name, x, x) if isinstance(x, int) else Input(name, dtype_of(x), x.shape)
        for name, x in data.items()
    )
    placements = {x: graph.placements[x] for x in (*needs, node.output) if x in graph.placements}
    alone = Graph(inputs, (node,), (node.output,), constants, (), placements)
    return Case(alone, case.options, (list(data.values()),))


class _Check:
    def __init__(self, case: Case, worker: CheckWorker, progress: Progress) -> None:
        self.case, self.worker, self.progress = case, worker, progress
        self.steps = [step for step in case.steps if step is not None]
        shapes = [[x if isinstance(x, int) else x.shape for x in step] for step in self.steps]
        self.report = Report(worker.description, shapes)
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
        self.progress(self._activity, done / len(self.steps))

    def _add(self, row: Row) -> None:
        known = self.report.rows.setdefault(row.value, row)
        if not row.ok or (row.share or 0) > (known.share or 0):
            self.report.rows[row.value] = row
        self._reached(row.value)

    def _node_by_node(self) -> tuple[Case, Verdict] | None:
        """Bounds widen with depth and a crash names no node, so each one is also run alone."""
        self._begin("running each node alone")
        for moment in trace(self.case.graph, self.steps):
            node, case = moment.node, _alone(self.case, moment)
            verdict = self.worker.judge(case)
            if verdict.unsupported:
                self.report.notes.append(f"{node.label} did not run alone: {verdict.unsupported}")
                continue
            shape, dtype = moment.metas[node.output]
            self._add(Row(node.output, (node.op,), node.origin, shape, dtype, not verdict.finding))
            if verdict.finding:
                found = replace(verdict.finding, origin=node.origin, step=moment.step)
                verdict.finding = replace(
                    found, op=found.op or node.op, value=found.value or node.output
                )
                return case, verdict
        return None

    def _require_valid(self, count: int, given: bool) -> None:
        """The judge passes a run that both twins refuse, but such a run checks nothing."""
        try:
            for _ in trace(self.case.graph, self.steps[:count]):
                pass
        except DataError as error:
            advice = "" if given else ". These were generated: give real ones with --inputs"
            raise DataError(f"the inputs are invalid: {error}{advice}") from None

    def judge(self, given: int) -> None:
        self._begin("comparing each node with the reference")
        case, report = self.case, self.report
        verdict = self.worker.watch(case, self._add)
        if verdict.unsupported:
            raise UnsupportedError(verdict.unsupported)
        report.tally = verdict.tally
        if invalid := verdict.tally.coverage["invalid data"]:
            self._require_valid(max(given, 1), bool(given))
            report.notes.append(f"{invalid} runs were not checked: an index was out of range")
            self.steps = self.steps[: max(given, 1)]
        finding = verdict.finding
        if finding and finding.covers:
            self._begin("cutting the node out")
            smallest = Smallest(case, verdict, self.worker.judge)
            smallest.cut_down()
            case = smallest.case
        elif finding or not report.rows:
            case, verdict = self._node_by_node() or (case, verdict)
        if verdict.finding:
            report.findings.append(verdict.finding)
            report.case = replace(case, note={"finding": str(verdict.finding)})
            if verdict.finding.step == 0 and verdict.finding.op != "output":
                last = max((self._positions[name] for name in report.rows), default=0)
                report.unreached = [x.label for x in self.case.graph.nodes[last:] if x.op in OPS]

    def compare_with_fp32(self, source: Graph) -> None:
        self._begin("comparing fp16 with fp32")
        rows, findings = self.report.drift, self.report.findings
        for x in drift(source, self.case.graph, self.steps):
            if isinstance(x, Drift):
                rows[x.value] = max(rows.get(x.value, x), x, key=lambda x: (x.overflows, x.error))
                self._reached(x.value)
            elif all((x.kind, x.value) != (known.kind, known.value) for known in findings):
                findings.append(x)


def check_runs(
    graph: Graph,
    given: Sequence[Arguments],
    target: Target,
    options: Options,
    precision: str | None = None,
    out: Path | None = None,
    timeout: float = TIMEOUT,
    progress: Progress = lambda activity, share: None,
) -> Report:
    runnable = in_precision(graph, precision)
    for arguments in given:
        runnable.infer(arguments)
    steps = runs(graph, given)
    require(steps, "no inputs that the model accepts could be generated: give some with --inputs")
    with CheckWorker(target, timeout) as worker:
        job = _Check(Case(runnable, replace(options, poison=True), tuple(steps)), worker, progress)
        job.judge(len(given))
    report = job.report
    if out and report.case:
        data = dumps(report.case)
        name = f"{report.findings[0].op or 'model'}-{hashlib.sha256(data).hexdigest()[:8]}"
        report.path = out / f"{name}{SUFFIX}"
        write_atomically(report.path, data)
    if any(isinstance(x, Meta) and x.dtype == "float16" for x in runnable.bounds.values()):
        job.compare_with_fp32(graph)
    return report

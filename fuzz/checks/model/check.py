"""Checks one model, and names the first node that goes wrong (docs/checking-a-model.md)."""

import hashlib
import numbers
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from texeltwin.backends.registry import Target, executorch_runtime
from texeltwin.backends.support import BackendInfo
from texeltwin.formats.arrays import as_array, converted
from texeltwin.formats.case import SUFFIX, Case, dumps
from texeltwin.formats.executorch.blob import is_dynamic
from texeltwin.formats.executorch.edit import contents_of
from texeltwin.fuzz.checks.model.drift import TOLERANCE
from texeltwin.fuzz.checks.model.export import Expected, check_export
from texeltwin.fuzz.checks.model.inputs import runs
from texeltwin.fuzz.checks.model.job import Job, Progress
from texeltwin.fuzz.checks.model.report import Report
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.child_process.bug_report import bug_report, write_beside
from texeltwin.reference.errors import Error, require
from texeltwin.reference.files import write_atomically
from texeltwin.reference.graph import Graph
from texeltwin.reference.op import Meta
from texeltwin.reference.protocol import Arguments, Options
from texeltwin.reference.rewrite import in_precision

# For one call into the backend.
TIMEOUT = 300.0


def check(
    graph: Graph,
    *inputs: Any,
    expected: Any = None,
    precision: str | None = None,
    keep_fp32: Sequence[str] = (),
    backend: str = "vulkan",
    storage: str | None = None,
    packed_dim: int | None = None,
    device: int | str | None = None,
    shaders: str | Path | None = None,
    runner: str | None = None,
    library: str | Path | Sequence[str | Path] = (),
    arithmetic: object = None,
    out: str | Path | None = None,
    fp16_tolerance: float = TOLERANCE,
) -> Report:
    """Hold each node to the reference, on these inputs or else on generated ones.

    A dynamic graph also runs at its bound and at smaller shapes. The backend runs in a child
    process, so that a crash is one more finding. A failing case is saved in the folder `out`.
    An output that fp16 puts off by more than the share `fp16_tolerance` is a finding too.
    `expected` is the outputs that these inputs should give, or the graph that was exported.
    """
    if not isinstance(graph, Graph):
        raise Error(f"expected a graph from from_torch or load, not {type(graph).__name__}")
    require(isinstance(backend, str), "the backend runs in a child process, so give its name")
    if not (expected is None or isinstance(expected, Graph)):
        expected = [
            list(map(as_array, expected if isinstance(expected, list | tuple) else [expected]))
        ]
    libraries = tuple(map(Path, [library] if isinstance(library, str | Path) else library))
    looser = None if arithmetic is None else str(arithmetic)
    return check_runs(
        graph,
        [converted(graph.inputs, inputs)] if inputs else [],
        Target(
            backend, device, Path(shaders) if shaders else None, False, runner, libraries, looser
        ),
        Options(storage=storage, packed_dim=packed_dim),
        precision,
        Path(out) if out else None,
        fp16_tolerance=fp16_tolerance,
        keep_fp32=keep_fp32,
        expected=expected,
    )


def target_for(graph: Graph, target: Target) -> Target:
    """With a runner or a library and no backend, the file says which backend is meant."""
    if not (graph.file and target.backend == Target.backend and (target.runner or target.library)):
        return target
    name = next((x for x in ("vulkan", "xnnpack") if x in contents_of(graph.file)), "portable")
    return replace(target, backend=f"executorch-{name}")


def _checked_source(
    graph: Graph, expected: Expected | None, given: Sequence[Arguments]
) -> Graph | None:
    """The graph that was exported, if that is what is expected."""
    if not isinstance(expected, Graph):
        require(
            expected is None or given,
            "expected outputs need the inputs that give them: add --inputs",
        )
        counts = f"{len(expected or ())} runs have expected outputs, and {len(given)} have inputs"
        require(expected is None or len(expected) == len(given), counts)
        return None
    source = in_precision(expected, "fp32" if expected.replaced_dtypes else None)
    ours, theirs = (
        [(getattr(x, "dtype", "int"), len(getattr(x, "dims", ()))) for x in g.inputs]
        for g in (graph, source)
    )
    require(
        ours == theirs,
        f"the model's inputs have the dtypes and ranks {ours}, and its source's {theirs}",
    )
    for arguments in given:
        source.infer(arguments)
    return source


def _say_what_runs(
    report: Report, graph: Graph, ran: Graph, target: Target, info: BackendInfo
) -> None:
    if ran.file:
        counts = contents_of(ran.file).items()
        parts = (
            f"{n} CPU kernel calls" if x == "kernel" else f"{n} {x} partitions" for x, n in counts
        )
        report.ran = f"Ran the file's own bytes ({', '.join(parts)})"
    elif executorch_runtime(target.backend):
        report.ran = "Ran a program that was made from the model's graph, and not a file of yours"
        if graph.file and info.runs_files:
            report.doubts.append(
                "--precision changes the model, so the file's own bytes were not run"
            )


def _save(report: Report, out: Path, child: ChildProcess) -> None:
    assert report.case
    data = dumps(report.case)
    name = f"{report.findings[0].op or 'model'}-{hashlib.sha256(data).hexdigest()[:8]}"
    report.path = out / f"{name}{SUFFIX}"
    write_atomically(report.path, data)
    if child.info.has_bug_report:
        report.files = write_beside(report.path, bug_report(child, report.path))


def _add_export(
    report: Report, graph: Graph, expected: Expected, steps: Sequence[Arguments]
) -> None:
    """Say whether it is the export or the runtime that is wrong."""
    finding, doubts = check_export(graph, expected, steps)
    runtime = (
        "is wrong" if report.findings else "was not shown right" if report.doubts else "is right"
    )
    export = "is wrong" if finding else "was not shown right" if doubts else "is right"
    report.notes.insert(0, f"The export {export}, and the runtime {runtime}")
    report.findings += [finding] if finding else []
    report.doubts += doubts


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
    expected: Expected | None = None,
) -> Report:
    require(
        isinstance(fp16_tolerance, numbers.Real) and fp16_tolerance >= 0,
        f"the fp16 tolerance must be a share such as {TOLERANCE}, not {fp16_tolerance!r}",
    )
    runnable, target = in_precision(graph, precision, keep_fp32), target_for(graph, target)
    for arguments in given:
        runnable.infer(arguments)
    source = _checked_source(graph, expected, given)
    with ChildProcess(target, timeout, threads=True) as child:
        info = child.info
        runnable = runnable if info.runs_files else runnable.with_file(None)
        # A .pte does not say which sizes it was exported for, and may fail at any other.
        resize = (source is not None or not runnable.file) and not info.is_remote
        steps = runs(graph, given, resize, source)
        require(
            steps, "no inputs that the model accepts could be generated: give some with --inputs"
        )
        job = Job(Case(runnable, replace(options, poison=True), tuple(steps)), child, progress)
        report = job.report
        _say_what_runs(report, graph, runnable, target, info)
        if is_dynamic(graph) and not resize:
            report.notes.append(
                "Only the listed shapes were run. For more, give --inputs or a .pt2 as --expected"
            )
        job.judge(len(given))
        if out and report.case:
            _save(report, out, child)
    if expected is not None:
        progress("comparing the file with what is expected", 0)
        _add_export(report, graph, source or expected, job.steps)
    report.fp16_tolerance = float(fp16_tolerance)
    if any(isinstance(x, Meta) and x.dtype == "float16" for x in runnable.bounds.values()):
        job.compare_with_fp32(graph)
    return report

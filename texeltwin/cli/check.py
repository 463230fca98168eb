import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from texeltwin.cli.common import (
    BackendOption,
    DeviceOption,
    HtmlOption,
    JsonOption,
    OutOption,
    ShadersOption,
    TimeoutOption,
    ValidateOption,
    require_writable,
)
from texeltwin.cli.model import (
    InputsOption,
    MethodOption,
    ModelArgument,
    PackedOption,
    PrecisionOption,
    StorageOption,
    WeightsOption,
    layout_options,
    open_model,
    print_table,
)
from texeltwin.fuzz.printable import one_line
from texeltwin.fuzz.settings import Settings
from texeltwin.reports.output import Status, write_json

if TYPE_CHECKING:
    from texeltwin.fuzz.checks.model.report import Report


# Enough to show a small model whole, and few enough to leave the verdict on the screen.
_ROWS = 12


def _print_heading(title: str, shown: int, total: int) -> None:
    part = f": the worst {shown} of {total} (--all-rows shows every one)" if shown < total else ""
    print(f"\n{title}{part}")


def _print_nodes(report: "Report", count: int) -> None:
    rows = report.worst_rows(count)
    _print_heading("Nodes against the reference", len(rows), len(report.rows))
    print_table(
        ("", "node", "op", "result", "layout", "max error", "of bound", "weak", "unjudged"),
        (
            (
                row.mark,
                row.origin or row.value,
                "+".join(row.ops),
                f"{row.dtype}{list(row.shape)}",
                row.layout,
                "" if row.error is None else f"{row.error:.2g}",
                "" if row.share is None else f"{row.share:.3g}",
                *(f"{x:.1%}" if x else "" for x in (row.weak, row.unjudged)),
            )
            for row in rows
        ),
    )


def _print_drift(report: "Report", count: int) -> None:
    rows = report.worst_drift(count)
    _print_heading("fp16 against fp32", len(rows), len(report.drift))
    print_table(
        ("", "node", "op", "largest", "rms error", "not finite"),
        (
            (
                row.mark,
                row.origin or row.value,
                row.op,
                f"{row.peak:.4g}",
                f"{row.error:.3%}",
                str(row.overflows or ""),
            )
            for row in rows
        ),
    )


def check(
    model: ModelArgument,
    inputs: InputsOption = None,
    precision: PrecisionOption = None,
    fp16_tolerance: Annotated[
        float, typer.Option(min=0, help="The share by which fp16 may put an output off.")
    ] = 0.05,
    method: MethodOption = None,
    weights: WeightsOption = None,
    storage: StorageOption = None,
    packed: PackedOption = None,
    backend: BackendOption = Settings.backend,
    device: DeviceOption = None,
    shaders: ShadersOption = None,
    validate: ValidateOption = False,
    out: OutOption = Settings.out,
    timeout: TimeoutOption = 300,
    all_rows: Annotated[
        bool, typer.Option("--all-rows", help="Print a row for every node, not only the worst.")
    ] = False,
    json: JsonOption = None,
    html: HtmlOption = None,
) -> None:
    """Find the first node of a model that goes wrong."""
    from texeltwin.backends.registry import Target
    from texeltwin.fuzz.checks.model.check import check_runs
    from texeltwin.fuzz.gate.pyproject import replay_command
    from texeltwin.reports.progress import Line

    started, target = time.monotonic(), Target(backend, device, shaders, validate)
    require_writable(json, html)
    options = layout_options(storage, packed)
    graph, given = open_model(model, method, weights, inputs)
    line = Line(stderr=True)

    def progress(activity: str, share: float) -> None:
        line.show(f"{activity}: {share:.0%}", time.monotonic() - started)

    with line.live:
        report = check_runs(
            graph, given, target, options, precision, out, timeout, progress, fp16_tolerance
        )
    seconds, tally = time.monotonic() - started, report.tally
    print(report.verdict)
    if report.path:
        print(f"  {replay_command(report.path, target)}")
    print(f"\nChecked {one_line(model)} on {one_line(report.device)}")
    for step, shapes in enumerate(report.runs):
        source = "given" if step < len(given) else "from the given data" if given else "generated"
        print(f"step {step}: {' '.join(map(str, shapes))}, {source}")
    print(f"{tally.executions} runs and {tally.probes} probes in {seconds:.1f} s")
    print(*filter(None, (tally.summary, report.accuracy, *report.notes)), sep="\n")
    if report.unreached:
        print(f"{len(report.unreached)} nodes after the fault were not checked")
    count = sys.maxsize if all_rows else _ROWS
    _print_nodes(report, count)
    if report.drift:
        _print_drift(report, count)
    write_json(json, {"model": str(model), "seconds": seconds, **report.plain()})
    if html:
        from texeltwin.reference.files import write_atomically
        from texeltwin.reports.html import check_page

        write_atomically(html, check_page(report, str(model), target, timeout).encode())
    failed = Status.FINDINGS if report.findings else Status.BAD_INPUT
    raise typer.Exit(Status.CLEAN if report.ok else failed)

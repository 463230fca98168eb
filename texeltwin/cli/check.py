import sys
import time
from typing import Annotated

import typer

from texeltwin.cli import args
from texeltwin.fuzz.printable import one_line
from texeltwin.fuzz.settings import Settings
from texeltwin.reports.output import Status, write_json

# Enough to show a small model whole, and few enough to leave the verdict on the screen.
_ROWS = 12


def check(
    model: args.Model,
    inputs: args.Inputs = None,
    precision: args.Precision = None,
    keep_fp32: Annotated[
        list[str] | None, typer.Option(help="A module to leave in fp32. It can be repeated.")
    ] = None,
    fp16_tolerance: Annotated[
        float, typer.Option(min=0, help="The share by which fp16 may put an output off.")
    ] = 0.05,
    method: args.Method = None,
    weights: args.Weights = None,
    storage: args.Storage = None,
    packed: args.Packed = None,
    backend: args.Backend = Settings.backend,
    device: args.Device = None,
    shaders: args.Shaders = None,
    validate: args.Validate = False,
    out: args.Out = Settings.out,
    timeout: args.Timeout = 300,
    all_rows: Annotated[
        bool, typer.Option("--all-rows", help="Print a row for every node, not only the worst.")
    ] = False,
    json: args.Json = None,
    html: args.Html = None,
) -> None:
    """Find the first node of a model that goes wrong."""
    from texeltwin.backends.registry import Target
    from texeltwin.cli.parsing import layout_options, open_model, require_writable
    from texeltwin.fuzz.checks.model.check import check_runs
    from texeltwin.fuzz.gate.pyproject import replay_command
    from texeltwin.reports.check import print_tables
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
            graph,
            given,
            target,
            options,
            precision,
            out,
            timeout,
            progress,
            fp16_tolerance,
            keep_fp32 or (),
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
    print_tables(report, sys.maxsize if all_rows else _ROWS)
    write_json(json, {"model": str(model), "seconds": seconds, **report.plain()})
    if html:
        from texeltwin.reference.files import write_atomically
        from texeltwin.reports.html import check_page

        write_atomically(html, check_page(report, str(model), target, timeout).encode())
    failed = Status.FINDINGS if report.findings else Status.BAD_INPUT
    raise typer.Exit(Status.CLEAN if report.ok else failed)

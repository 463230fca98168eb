import sys
import time
from pathlib import Path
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
    expected: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="The outputs that --inputs should give, or the .pt2 that the model was made from.",
        ),
    ] = None,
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
    runner: args.Runner = None,
    library: args.Library = None,
    arithmetic: args.Arithmetic = None,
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
    from texeltwin.cli.parsing import layout_options, open_expected, open_model, require_writable
    from texeltwin.fuzz.checks.model.check import check_runs, target_for
    from texeltwin.reports.bug_report import write_bug_reports
    from texeltwin.reports.check import print_tables
    from texeltwin.reports.finding import check_views
    from texeltwin.reports.progress import Line

    started = time.monotonic()
    require_writable(json, html)
    options = layout_options(storage, packed)
    graph, given = open_model(model, method, weights, inputs)
    wanted = open_expected(expected, graph) if expected else None
    target = Target(backend, device, shaders, validate, runner, tuple(library or ()), arithmetic)
    target = target_for(graph, target)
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
            wanted,
        )
    seconds, tally = time.monotonic() - started, report.tally
    print(report.verdict)
    views = check_views(report, target)
    write_bug_reports(views, [report.device])
    if report.path:
        print(*(f"  {x}" for x in (*views[0].pointers(), views[0].replay)), sep="\n")
    print(f"\nChecked {one_line(model)} on {one_line(report.device)}")
    if report.ran:
        print(report.ran)
    for step, shapes in enumerate(report.runs):
        source = "given" if step < len(given) else "from the given data" if given else "generated"
        print(f"step {step}: {' '.join(map(str, shapes))}, {source}")
    print(f"{tally.executions} runs and {tally.probes} probes in {seconds:.1f} s")
    print(*filter(None, (tally.summary, report.accuracy, *report.notes)), sep="\n")
    if report.unreached:
        print(f"{len(report.unreached)} nodes after the fault were not checked")
    print_tables(report, sys.maxsize if all_rows else _ROWS)
    write_json(
        json,
        {
            "model": str(model),
            "seconds": seconds,
            **report.plain(),
            "findings": [x.plain() for x in views],
        },
    )
    if html:
        from texeltwin.reference.files import write_atomically
        from texeltwin.reports.html import check_page

        write_atomically(html, check_page(report, str(model), target, timeout).encode())
    failed = Status.FINDINGS if report.findings else Status.BAD_INPUT
    raise typer.Exit(Status.CLEAN if report.ok else failed)

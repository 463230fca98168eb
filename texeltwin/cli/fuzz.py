import signal
from dataclasses import replace
from typing import Annotated

import typer

from texeltwin.cli import args
from texeltwin.fuzz.settings import Settings


def fuzz(
    context: typer.Context,
    seconds: Annotated[float | None, typer.Option(help="How long to run.  [default: 60]")] = None,
    examples: Annotated[int | None, typer.Option(min=1, help="How many graphs to run.")] = None,
    seed: Annotated[
        int | None, typer.Option(help="The same seed gives the same cases.  [default: random]")
    ] = None,
    op_names: Annotated[
        str | None, typer.Option("--ops", help="Only these ops, such as convolution,add.")
    ] = None,
    sizes: Annotated[
        str, typer.Option(help="Which tier of cases to draw: small, large or all.")
    ] = Settings.sizes,
    data: Annotated[
        str, typer.Option(help="all, or ordinary: no NaN, infinity or extreme magnitude.")
    ] = Settings.data,
    workers: Annotated[
        str | None,
        typer.Option(
            "-n", "--workers", help="How many workers here, or auto.  [default: 1, or 0 with --tx]"
        ),
    ] = None,
    tx: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GATEWAY",
            help="Add workers as pytest-xdist does: ssh=HOST, 4*ssh=HOST or socket=HOST:PORT.",
        ),
    ] = None,
    part: Annotated[
        str | None,
        typer.Option("--shard", metavar="I/N", help="Run only the I-th of N parts, from 1."),
    ] = None,
    backend: args.Backend = Settings.backend,
    export: Annotated[
        bool, typer.Option("--export", help="Go through ExecuTorch's exporter, to test it as well.")
    ] = False,
    device: args.Device = None,
    shaders: args.Shaders = None,
    validate: args.Validate = False,
    runner: args.Runner = None,
    library: args.Library = None,
    arithmetic: args.Arithmetic = None,
    out: args.Out = Settings.out,
    shrink_seconds: Annotated[
        float, typer.Option(min=0, help="The most to spend on shrinking each finding.")
    ] = Settings.shrink_seconds,
    max_findings: Annotated[
        int | None, typer.Option(min=1, help="Stop a worker after this many findings.")
    ] = None,
    timeout: args.Timeout = Settings.timeout,
    json: args.Json = None,
    junit: args.Junit = None,
    markdown: args.Markdown = None,
    html: args.Html = None,
) -> None:
    """Generate graphs, run them on a backend, and check every result against the reference."""
    from texeltwin.backends.registry import EXPORT, executorch_runtime
    from texeltwin.cli.parsing import for_campaign, gateways, require_writable, typed_settings
    from texeltwin.fuzz import campaign
    from texeltwin.fuzz.campaign.results import Results
    from texeltwin.fuzz.campaign.shard_record import Recorder
    from texeltwin.fuzz.generate.seeded import keep_hypothesis_files_in_cache
    from texeltwin.reference.errors import require
    from texeltwin.reports.campaign import conclude
    from texeltwin.reports.progress import Progress

    settings = typed_settings(context)
    if export:
        require(executorch_runtime(settings.backend), "--export needs an executorch backend")
        settings = replace(settings, backend=settings.backend.removesuffix(EXPORT) + EXPORT)
    hosts = gateways(workers or (0 if tx else settings.workers), tx or [])
    require_writable(settings.out, json, junit, markdown, html)
    results, progress = Results(for_campaign(settings, op_names, part)), Progress()
    recorder = Recorder(results) if part else None

    def on_message(results: Results) -> None:
        if recorder:
            recorder.update()
        progress(results)

    keep_hypothesis_files_in_cache()
    for number in (signal.SIGINT, signal.SIGTERM):  # CI ends a job that runs over with either.
        signal.signal(number, lambda *_: campaign.interrupt(results))
    try:
        with progress.live:
            campaign.run(results, hosts, on_message)
        results.finish()
        if not (results.findings or results.interrupted):
            require(results.tally.graphs, "no graph was checked")
            require(not results.tally.is_empty, "no element could be judged")
    except Exception as error:
        results.error = str(error) or repr(error)
        raise
    finally:  # An error does not undo what was found before it.
        if recorder:
            recorder.write(finished=True)
        status = conclude(results, json, junit, markdown, html)
    raise typer.Exit(status)

import difflib
import os
import re
import secrets
import signal
from dataclasses import replace
from typing import Annotated

import typer

from texeltwin.cli import args
from texeltwin.cli.common import require_writable, settings_with
from texeltwin.fuzz.generate.tiers import SIZES
from texeltwin.fuzz.settings import Settings

DEFAULT_SECONDS = 60.0
# Names that people know these ops by.
_ALIASES = {
    **dict.fromkeys(
        ("conv", "conv1d", "conv2d", "conv_transpose2d", "conv_with_clamp"), "convolution"
    ),
    **dict.fromkeys(("mm", "bmm", "addmm", "linear"), "matmul"),
    **dict.fromkeys(("sdpa", "scaled_dot_product_attention"), "attention"),
    **dict.fromkeys(("hardtanh", "relu6"), "clamp"),
    **dict.fromkeys(("embedding", "index"), "index_select"),
    **dict.fromkeys(("batch_norm_legit_no_training", "batch_norm_legit"), "batch_norm"),
    "group_norm": "layer_norm",
    "view": "reshape",
    "transpose": "permute",
    "pad": "constant_pad_nd",
    "to": "cast",
    "max_pool2d_with_indices": "max_pool2d_indices",
}


def parse_ops(text: str) -> tuple[str, ...]:
    """Op names from a list. ATen's spellings work too: `aten.add.Tensor`, `aten::_softmax`."""
    from texeltwin.reference import Error
    from texeltwin.reference.ops import OPS

    wanted = set()
    for word in re.findall(r"[^\s,;]+", text) or [text]:
        name = re.sub(
            r"^(torch\.ops\.)?((aten|et_vk)(\.|::))?_?(native_)?|(_copy)?(\..*)?$", "", word.lower()
        )
        name = _ALIASES.get(name, name)
        if name not in OPS:
            close = difflib.get_close_matches(name, OPS)
            hint = f"Did you mean {' or '.join(close)}? " if close else ""
            raise Error(f"unknown op {word!r}. {hint}`texeltwin ops` lists them all")
        wanted.add(name)
    return tuple(op for op in OPS if op in wanted)


def _parse_shard(text: str, settings: Settings) -> tuple[int, int]:
    from texeltwin.reference.errors import Error, require

    match = re.fullmatch(r"\s*(\d+)\s*(?:/|of)\s*(\d+)\s*", text)
    if not (match and 1 <= int(match[1]) <= int(match[2])):
        raise Error(f"--shard must be I/N, with I from 1 to N, not {text!r}")
    require(settings.seed is not None, "--shard needs a --seed, the same for every shard")
    count = int(match[2])
    require(count <= (settings.examples or count), "there are more shards than --examples")
    return int(match[1]), count


def _completed(settings: Settings, shard: str | None) -> Settings:
    """The settings, checked, and with what the user left open filled in."""
    from texeltwin.fuzz.generate.cases import ALL_OPS
    from texeltwin.reference.errors import require

    seconds, examples = settings.seconds, settings.examples
    require(seconds is None or seconds > 0, "--seconds must be above 0")
    require(settings.sizes in SIZES, f"--sizes must be one of {', '.join(SIZES)}")
    return replace(
        settings,
        seed=secrets.randbelow(2**31) if settings.seed is None else settings.seed,
        seconds=DEFAULT_SECONDS if seconds is None and examples is None else seconds,
        ops=parse_ops(",".join(settings.ops)) if settings.ops else ALL_OPS,
        shard=settings.shard if shard is None else _parse_shard(shard, settings),
    )


def _gateways(workers: int | str, tx: list[str]) -> list[str]:
    """A gateway for each worker. A single worker on this host needs none."""
    from texeltwin.reference.errors import require

    count = str(os.cpu_count() or 1) if workers == "auto" else str(workers)
    require(count.isdecimal() and (int(count) or tx), "-n must be a count, or auto")
    if int(count) == 1 and not tx:
        return []
    from texeltwin.fuzz.campaign.xdist_controller import parse_gateways

    return ["popen"] * int(count) + parse_gateways(tx)


def fuzz(
    context: typer.Context,
    seconds: Annotated[float | None, typer.Option(help="How long to run.  [default: 60]")] = None,
    examples: Annotated[int | None, typer.Option(min=1, help="How many graphs to run.")] = None,
    seed: Annotated[
        int | None, typer.Option(help="The same seed gives the same cases.  [default: random]")
    ] = None,
    ops: Annotated[
        str | None, typer.Option(help="Only these ops, such as convolution,add.")
    ] = None,
    sizes: Annotated[
        str, typer.Option(help="Which tier of cases to draw: small, large or all.")
    ] = Settings.sizes,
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
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Run only the I-th of N parts, from 1.")
    ] = None,
    backend: args.Backend = Settings.backend,
    export: Annotated[
        bool, typer.Option("--export", help="Go through ExecuTorch's exporter, to test it as well.")
    ] = False,
    device: args.Device = None,
    shaders: args.Shaders = None,
    validate: args.Validate = False,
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
    from texeltwin.fuzz import campaign
    from texeltwin.fuzz.campaign.results import Results
    from texeltwin.fuzz.campaign.shard_record import Recorder
    from texeltwin.fuzz.generate.seeded import keep_hypothesis_files_in_cache
    from texeltwin.reference.errors import require
    from texeltwin.reports.campaign import conclude
    from texeltwin.reports.progress import Progress

    settings = settings_with(
        context,
        seed=seed,
        ops=(ops,),
        sizes=sizes.strip().lower(),
        backend=backend,
        device=device,
        shaders=shaders,
        validate=validate,
        out=out,
        shrink_seconds=shrink_seconds,
        max_findings=max_findings,
        timeout=timeout,
    )
    if (seconds, examples) != (None, None):  # Either replaces both of the project's.
        settings = replace(settings, seconds=seconds, examples=examples)
    if export:
        require(executorch_runtime(settings.backend), "--export needs an executorch backend")
        settings = replace(settings, backend=settings.backend.removesuffix(EXPORT) + EXPORT)
    gateways = _gateways(workers or (0 if tx else settings.workers), tx or [])
    require_writable(settings.out, json, junit, markdown, html)
    results, progress = Results(_completed(settings, shard)), Progress()
    recorder = Recorder(results) if shard else None

    def on_message(results: Results) -> None:
        if recorder:
            recorder.update()
        progress(results)

    keep_hypothesis_files_in_cache()
    for number in (signal.SIGINT, signal.SIGTERM):  # CI ends a job that runs over with either.
        signal.signal(number, lambda *_: campaign.interrupt(results))
    try:
        with progress.live:
            campaign.run(results, gateways, on_message)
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

import difflib
import math
import os
import re
import secrets
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from texeltwin.cli.common import (
    BackendOption,
    DeviceOption,
    JsonOption,
    ShadersOption,
    Status,
    TimeoutOption,
    ValidateOption,
    write_json,
)

if TYPE_CHECKING:
    from texeltwin.fuzz.results import Results

DEFAULT_SECONDS = 60.0
_PLAIN_LINE_SECONDS = 10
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
    """Also as ATen spells them: `aten.add.Tensor`, `aten::_softmax`, `native_layer_norm`."""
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


class _Progress:
    """One live line on a terminal, and a plain line now and then in a log."""

    def __init__(self) -> None:
        from rich.console import Console

        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self.live = self._console.status("starting")
        self._devices = self._findings = 0
        self._next_line = float(_PLAIN_LINE_SECONDS)

    def __call__(self, results: "Results") -> None:
        for device in results.devices[self._devices :]:
            self._console.print(f"Fuzzing {device} with seed {results.campaign.seed}")
        for cause in list(results.findings)[self._findings :]:
            self._console.print(f"{results.seconds:5.1f} s  found {cause}")
        self._devices, self._findings = len(results.devices), len(results.findings)
        line = f"{results.seconds:5.1f} s  {results.tally.graphs} graphs, {self._findings} findings"
        self.live.update(line)
        if not self._console.is_terminal and results.seconds >= self._next_line:
            self._console.print(line)
            self._next_line = results.seconds + _PLAIN_LINE_SECONDS


def _print_summary(results: "Results") -> None:
    from texeltwin.formats.case import load_case
    from texeltwin.fuzz.batches import combinations
    from texeltwin.fuzz.results import replay_command

    for cause, saved in results.findings.items():
        print(f"\n{saved.finding}")
        print(*(f"    {line}" for line in str(load_case(saved.path).graph).splitlines()), sep="\n")
        print(
            f"  seen {results.occurrences[cause]} times"
            + ", but did not repeat" * saved.intermittent
        )
        print(f"  {replay_command(saved.path, results.campaign.target)}")
        if report := results.reports.get(cause):
            runner = shlex.join(["python", str(report.with_name("run_finding.py")), str(report)])
            print(f"  confirmed against eager PyTorch: {runner}")
        elif cause in results.reports:
            print("  not confirmed: eager PyTorch also misses the bounds, or cannot run it")
    tally, total = results.tally, len(combinations(results.campaign.ops))
    counts = f"{tally.graphs} graphs, {tally.nodes} nodes and {tally.executions} runs"
    print(f"\n{counts} in {results.seconds:.1f} s")
    if tally.unsupported:
        print(f"{tally.unsupported} more graphs were not supported")
    unjudged = tally.unjudged / max(tally.elements, 1)
    print(f"{tally.elements} elements compared, {unjudged:.2%} unjudged")
    if any(name.startswith("shader") for name in tally.coverage):
        reached = total - len(results.unreached())
        print(f"{reached} of {total} combinations of op, dtype, storage and packing reached")
    print(f"{len(results.findings)} findings" + ", interrupted" * results.interrupted)


def fuzz(
    seconds: Annotated[float | None, typer.Option(help="How long to run.  [default: 60]")] = None,
    examples: Annotated[int | None, typer.Option(min=1, help="How many graphs to run.")] = None,
    seed: Annotated[
        int | None, typer.Option(help="The same seed gives the same cases.  [default: random]")
    ] = None,
    ops: Annotated[
        str | None, typer.Option(help="Only these ops, such as convolution,add.")
    ] = None,
    workers: Annotated[
        str, typer.Option("-n", "--workers", help="How many processes, or auto.")
    ] = "1",
    backend: BackendOption = "vulkan",
    export: Annotated[
        bool, typer.Option("--export", help="Go through ExecuTorch's exporter, to test it as well.")
    ] = False,
    device: DeviceOption = None,
    shaders: ShadersOption = None,
    validate: ValidateOption = False,
    out: Annotated[Path, typer.Option(file_okay=False, help="Where to save failing cases.")] = Path(
        "findings"
    ),
    shrink_seconds: Annotated[
        float, typer.Option(min=0, help="The most to spend on shrinking each finding.")
    ] = 8,
    max_findings: Annotated[
        int | None, typer.Option(min=1, help="Stop a worker after this many findings.")
    ] = None,
    timeout: TimeoutOption = 30,
    json: JsonOption = None,
) -> None:
    """Generate graphs, run them on a backend, and check every result against the reference."""
    from texeltwin.backends.registry import EXPORT, Target, executorch_runtime
    from texeltwin.fuzz import campaign
    from texeltwin.fuzz.batches import Campaign
    from texeltwin.fuzz.results import Results
    from texeltwin.fuzz.strategies import ALL_OPS
    from texeltwin.reference.errors import Error, require

    require(seconds is None or 0 < seconds <= math.inf, "--seconds must be above 0")
    require(
        workers == "auto" or (workers.isdecimal() and int(workers) > 0),
        "-n must be a count, or auto",
    )
    if export:
        require(executorch_runtime(backend), "--export needs an executorch backend")
        backend = backend.removesuffix(EXPORT) + EXPORT
    settings = Campaign(
        seed=secrets.randbelow(2**31) if seed is None else seed,
        seconds=DEFAULT_SECONDS if seconds is None and examples is None else seconds,
        examples=examples,
        ops=ALL_OPS if ops is None else parse_ops(ops),
        target=Target(backend, device, shaders, validate),
        shrink_seconds=shrink_seconds,
        timeout=timeout,
        max_findings=max_findings,
    )
    results, progress = Results(settings, out), _Progress()
    with progress.live:
        count = (os.cpu_count() or 1) if workers == "auto" else int(workers)
        campaign.run(results, ["popen"] * count if count > 1 else [], progress)
    results.finish()
    _print_summary(results)
    write_json(json, results.plain())
    if results.findings or results.interrupted:
        raise typer.Exit(Status.FINDINGS if results.findings else Status.INTERRUPTED)
    if not results.tally.graphs:
        raise Error("no graph was checked")

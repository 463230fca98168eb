import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from texeltwin.cli import args
from texeltwin.reports.output import write_json
from texeltwin.reports.terminal import print_table

if TYPE_CHECKING:
    from texeltwin.reference.protocol import Timing


def _medians(runs: Sequence[Sequence["Timing"]]) -> list["Timing"]:
    """Each dispatch at its median time, laid end to end."""
    timings, start = [], 0.0
    for samples in zip(*runs):
        duration = statistics.median(x.duration for x in samples)
        timings.append(samples[0]._replace(start=start, duration=duration))
        start += duration
    return timings


def _by_shader(timings: Sequence["Timing"]) -> list[dict[str, Any]]:
    times = defaultdict(list)
    for timing in timings:
        times[timing.shader].append(timing.duration)
    slowest = sorted(times.items(), key=lambda item: -sum(item[1]))
    return [{"shader": name, "dispatches": len(x), "seconds": sum(x)} for name, x in slowest]


def _chrome_trace(
    device: str, timings: Sequence["Timing"], origins: Mapping[str, str]
) -> dict[str, Any]:
    thread = {"pid": 0, "tid": 0}
    events = [
        {
            "name": x.shader,
            "ph": "X",
            "ts": x.start * 1e6,
            "dur": x.duration * 1e6,
            "args": {"value": x.name, "origin": origins.get(x.name, "")},
            **thread,
        }
        for x in timings
    ]
    title = {"name": "process_name", "ph": "M", "args": {"name": device}, **thread}
    return {"traceEvents": [title, *events], "displayTimeUnit": "ms"}


def profile(
    model: args.Model,
    inputs: args.Inputs = None,
    precision: args.Precision = None,
    method: args.Method = None,
    weights: args.Weights = None,
    storage: args.Storage = None,
    packed: args.Packed = None,
    device: args.Device = None,
    shaders: args.Shaders = None,
    runs: Annotated[int, typer.Option(min=1, help="Each time is the median of this many.")] = 5,
    trace: Annotated[
        Path, typer.Option(dir_okay=False, help="Where to write the Chrome trace.")
    ] = Path("trace.json"),
    json: args.Json = None,
) -> None:
    """Time each shader of a model on the device's own clock."""
    from texeltwin.accelerated.runtime.backend import VulkanBackend
    from texeltwin.cli.parsing import layout_options, open_model, require_writable
    from texeltwin.fuzz.checks.model.inputs import generated
    from texeltwin.reference.rewrite import in_precision

    require_writable(trace, json)
    options = layout_options(storage, packed)
    graph, given = open_model(model, method, weights, inputs)
    arguments = given[0] if given else generated(graph, tuple(graph.largest_sizes))
    graph = in_precision(graph, precision)
    with closing(VulkanBackend(device, shaders)) as backend:
        program = backend.compile(graph, options)
        timings = _medians([program.profile(arguments) for _ in range(runs)])
    totals, total = _by_shader(timings), sum(x.duration for x in timings)
    print(f"Profiled {model} on {backend.description}\n")
    rows = [
        (f"{seconds * 1e3:.3f}", f"{seconds / (total or 1):.1%}", count, shader)
        for shader, count, seconds in (x.values() for x in totals)
    ]
    print_table(("ms", "share", "dispatches", "shader"), rows)
    print(f"\n{total * 1e3:.3f} ms in {len(timings)} dispatches, with a barrier after each")
    origins = {node.output: node.origin for node in graph.nodes}
    write_json(trace, _chrome_trace(backend.description, timings, origins))
    dispatches = [{**x._asdict(), "origin": origins.get(x.name, "")} for x in timings]
    summary = {"model": str(model), "devices": [backend.description], "seconds": total}
    write_json(json, {**summary, "shaders": totals, "dispatches": dispatches})
    print(f"Open {trace} in chrome://tracing or Perfetto")

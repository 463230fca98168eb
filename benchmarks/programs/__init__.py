"""Holds both ways of importing to eager PyTorch, on generated programs at several shapes.

    python -m benchmarks.programs --programs 2000
    python -m benchmarks.programs --first 17 --programs 1 --show

Every run must be right or refused. It exits 1 if one is wrong, or raises anything but `tt.Error`.
"""

import argparse
import contextlib
import logging
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.export import Dim
from torch.fx.experimental import _config

import texeltwin as tt
from benchmarks.programs.source import Program, generate
from texeltwin.reference.interpreter import run_with_bounds

ROUTES = ("from_torch", "pt2")
# The gravest first.
VERDICTS = ("wrong", "rounding", "refused", "right")


class Outcome(NamedTuple):
    # One of VERDICTS for each run that eager PyTorch completed.
    runs: list[str]
    # Why the first that is not right is not.
    detail: str = ""
    imported: bool = True


class NotSavedError(Exception):
    """PyTorch itself cannot export or save the program, so there is no file to open."""


def _imported(program: Program, route: str, folder: Path) -> tt.Graph:
    module, example = program.module(), (program.input(0),)
    if route == "from_torch":
        return tt.from_torch(module, example, program.dynamic_shapes(Dim.AUTO))
    # As docs/pytorch.md advises for a program that will meet size 1, or else with the defaults.
    small = program.has_small_sizes
    shapes = program.dynamic_shapes(Dim.AUTO(min=1) if small else Dim.AUTO)
    try:
        with _config.patch(backed_size_oblivious=small):
            exported = torch.export.export(module, example, dynamic_shapes=shapes)
        torch.export.save(exported, folder / "program.pt2")
    except Exception as error:
        raise NotSavedError from error
    return tt.load(folder / "program.pt2")


def _difference(got: tuple[np.ndarray, ...], want: list[np.ndarray]) -> str:
    if len(got) != len(want):
        return f"{len(got)} outputs, not {len(want)}"
    for i, (a, b) in enumerate(zip(got, want)):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"output {i} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}"
        scale = np.abs(b[np.isfinite(b)]).max(initial=1)
        if not np.allclose(a, b, 0, 1e-4 * scale, equal_nan=True):
            return f"output {i} is off by {np.abs(a - b).max():.3g}"
    return ""


def _is_rounding(graph: tt.Graph, inputs: list[torch.Tensor], want: list[np.ndarray]) -> bool:
    """Whether the last run's bounds hold PyTorch's answer, as they do for sin(a large sum)."""
    state = {}
    for x in inputs:
        bounds, state = run_with_bounds(graph, [x.numpy()], state)
    return all(x.accepts(y).all() and np.isfinite(x.error).all() for x, y in zip(bounds, want))


def judge(program: Program, route: str, backend: str, folder: Path) -> Outcome:
    runs = program.valid_runs()
    try:
        model = tt.compile(graph := _imported(program, route, folder), backend)
    except tt.Error as error:
        return Outcome(["refused"] * len(runs), str(error), imported=False)
    eager, made, results, details = program.module(), [], [], {}
    with model:
        for run in runs:
            x = program.input(run)
            try:
                got = model(x)
            except tt.Error as error:  # The state stays as it was, so eager skips this run too.
                result, detail = "refused", str(error)
            else:
                detail = _difference(got, want := [y.numpy() for y in eager(x.clone())])
                result, made = "wrong" if detail else "right", [*made, x]
                if "off by" in detail and _is_rounding(graph, made, want):
                    result = "rounding"
            results.append(result)
            details.setdefault(result, f"at {program.shapes[run]}: {detail}")
    return Outcome(results, next(details[x] for x in VERDICTS if x in details))


def outcomes(seeds: range, backend: str) -> Iterator[tuple[Program, str, Outcome]]:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for program in map(generate, seeds):
            # A file holds nothing of what `forward` assigns, and export warns of that.
            for route in ROUTES[:1] if program.assigns else ROUTES:
                with contextlib.suppress(NotSavedError):
                    yield program, route, judge(program, route, backend, Path(folder))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--backend", default="reference")
    parser.add_argument("--show", action="store_true", help="print each refusal and its source")
    options = parser.parse_args()
    logging.disable(logging.ERROR)
    counts = {route: Counter[str]() for route in ROUTES}
    seeds = range(options.first, options.first + options.programs)
    for program, route, outcome in outcomes(seeds, options.backend):
        verdict = next(x for x in VERDICTS if x in outcome.runs)
        counts[route].update(["programs", verdict, *(f"{x} runs" for x in outcome.runs)])
        counts[route]["refused at import"] += not outcome.imported
        if verdict != "right":
            print(program.seed, route, verdict, " ".join(outcome.detail.split())[:300], flush=True)
            if verdict == "wrong" or options.show:
                print(program.source)
    for route, count in counts.items():
        runs = sum(count[f"{x} runs"] for x in VERDICTS)
        print(
            f"{route}: {count['programs']} programs, {count['wrong']} wrong, "
            f"{count['rounding']} apart by magnified rounding, {count['refused']} "
            f"refused at import or at some shape ({count['refused'] / count['programs']:.1%}), "
            f"{count['refused at import']} of them at import; {count['refused runs']} of {runs} "
            f"runs refused ({count['refused runs'] / runs:.1%})"
        )
    return int(any(count["wrong"] for count in counts.values()))

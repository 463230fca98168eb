"""Turns what the user typed into settings, models and layouts."""

import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from texeltwin.fuzz.settings import Settings

if TYPE_CHECKING:
    from texeltwin.reference import Graph, Options
    from texeltwin.reference.protocol import Arguments


def settings_with(context: typer.Context, **options: Any) -> Settings:
    """The project's settings, overridden by those of `options` that the user typed."""
    from texeltwin.fuzz.gate.pyproject import find_settings

    def is_typed(name: str) -> bool:
        source = context.get_parameter_source(name)
        return source is not None and source.name == "COMMANDLINE"

    project, typed = find_settings(), {name: x for name, x in options.items() if is_typed(name)}
    settings = project.overridden(**typed)
    for name in project.target.options:
        if name not in settings.target.options and name not in typed:
            note = f"the project's `{name}` is for {project.backend}, and is not used"
            print(f"warning: {note}", file=sys.stderr)
    return settings


def require_writable(*paths: Path | None) -> None:
    """Find out before a long run, and not after it, that these files cannot be written."""
    from texeltwin.reference.errors import require

    for path in filter(None, paths):
        there = next(x for x in (path, *path.parents) if x.exists())
        require(there == path or there.is_dir(), f"cannot write {path}: {there} is not a folder")
        require(os.access(there, os.W_OK), f"cannot write {path}: {there} is read-only")


def open_model(
    model: Path, method: str | None, weights: list[Path] | None, inputs: list[Path] | None
) -> "tuple[Graph, list[Arguments]]":
    from texeltwin.formats.arrays import load_inputs
    from texeltwin.formats.load import load

    with warnings.catch_warnings(record=True, action="always") as caught:
        graph = load(model, method=method, weights=weights)
    for warning in caught:
        print(f"warning: {warning.message}", file=sys.stderr)
    return graph, load_inputs(inputs, graph.inputs) if inputs else []


def one_of(choices: Sequence[str], text: str, option: str) -> str:
    """The choice that `text` names, also cut short or in ExecuTorch's spelling (kWidthPacked)."""
    from texeltwin.reference import Error

    word = re.sub(r"^(k|tensor)|packed$", "", re.sub(r"[\W_]", "", text.lower()))
    matches = [x for x in choices if x.replace("_", "").startswith(word)]
    if len(matches) != 1:
        raise Error(f"{option} must be one of {', '.join(choices)}, not {text!r}")
    return matches[0]


def layout_options(storage: str | None, packed: str | None) -> "Options":
    from texeltwin.reference import Options
    from texeltwin.reference.layout import PACKED_DIMS, STORAGES

    numbered = {str(i): name for i, name in enumerate(PACKED_DIMS)}
    name = None if packed is None else one_of(PACKED_DIMS, numbered.get(packed, packed), "--packed")
    return Options(
        None if storage is None else one_of(STORAGES, storage, "--storage"),
        None if name is None else PACKED_DIMS.index(name),
    )

"""What the commands share: options and settings."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from texeltwin.fuzz.settings import Settings

BackendOption = Annotated[
    str,
    typer.Option(
        help="What to test: vulkan, reference, torch, executorch-vulkan, executorch-xnnpack, "
        "executorch-portable, module:object, or the name of an installed entry point."
    ),
]
DeviceOption = Annotated[
    str | None, typer.Option(help="A number from `texeltwin devices`, or part of a device's name.")
]
ShadersOption = Annotated[
    Path | None,
    typer.Option(
        exists=True,
        file_okay=False,
        help="A folder of files that replace the built-in shaders of the same name.",
    ),
]
ValidateOption = Annotated[
    bool,
    typer.Option(
        "--validate/--no-validate", help="Turn the validation layer's messages into findings."
    ),
]
TimeoutOption = Annotated[
    float,
    typer.Option(
        min=0.1, max=86400, help="Seconds after which a run has hung. Compiling gets ten times."
    ),
]
JsonOption = Annotated[
    Path | None, typer.Option("--json", dir_okay=False, help="Also write the result to this file.")
]
JunitOption = Annotated[Path | None, typer.Option(dir_okay=False, help="Write JUnit XML here.")]
MarkdownOption = Annotated[
    Path | None, typer.Option(dir_okay=False, help="Write a summary in Markdown here.")
]
HtmlOption = Annotated[
    Path | None, typer.Option(dir_okay=False, help="Write a self-contained report here.")
]
OutOption = Annotated[Path, typer.Option(file_okay=False, help="Where to save failing cases.")]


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

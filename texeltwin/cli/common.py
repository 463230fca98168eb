"""What the commands share: options, exit statuses and JSON output."""

import json
import math
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any

import typer


class Status(IntEnum):
    CLEAN = 0
    FINDINGS = 1
    BAD_INPUT = 2
    NO_DEVICE = 3
    INTERRUPTED = 130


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
    bool, typer.Option("--validate", help="Turn the validation layer's messages into findings.")
]
TimeoutOption = Annotated[float, typer.Option(min=0.1, help="Seconds after which a case has hung.")]
JsonOption = Annotated[
    Path | None, typer.Option("--json", dir_okay=False, help="Also write the result to this file.")
]


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become strings."""
    if isinstance(value, dict):
        return {key: _strict(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(x) for x in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path | None, result: Any) -> None:
    from texeltwin.reference.files import write_atomically

    if path:
        write_atomically(path, json.dumps(_strict(result), indent=2).encode() + b"\n")

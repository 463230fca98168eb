"""What a command gives to a script: its exit status and its JSON."""

import json
import math
from enum import IntEnum
from pathlib import Path
from typing import Any


class Status(IntEnum):
    CLEAN = 0
    FINDINGS = 1
    BAD_INPUT = 2
    NO_DEVICE = 3
    INTERRUPTED = 130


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

"""What two runs must have in common to be parts of one campaign."""

import hashlib
from collections.abc import Iterable, Mapping
from importlib import resources
from importlib.metadata import version
from pathlib import Path
from typing import Any

from texeltwin.backends.registry import Target

# The packages that draw the cases, run them and judge them.
_PACKAGES = ("reference", "accelerated", "formats", "backends", "fuzz")


def _digest(files: Iterable[tuple[str, str]]) -> str:
    return hashlib.sha256(ascii(sorted(files)).encode()).hexdigest()[:16]


def _sources() -> Iterable[tuple[str, str]]:
    for package in _PACKAGES:
        folder = Path(str(resources.files(f"texeltwin.{package}")))
        for path in folder.rglob("[!.]*.py"):
            yield f"{package}/{path.relative_to(folder)}", path.read_text("utf-8")


def fingerprint(target: Target) -> dict[str, str]:
    """Digests of the code and shaders. They go by contents, since paths differ by host."""
    return {
        "shaders": _digest(target.shader_texts().items()),
        "the version of texeltwin": _digest(_sources()),
        "the version of Hypothesis": version("hypothesis"),
        "the version of NumPy": version("numpy"),
    }


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str:
    return " and ".join(x for x in {**ours, **theirs} if ours.get(x) != theirs.get(x))

"""Reads a project's settings from `[tool.texeltwin]` (docs/ci.md)."""

import difflib
import os
import shlex
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from texeltwin.backends.registry import Target
from texeltwin.fuzz.generate.tiers import DATA, SIZES
from texeltwin.fuzz.settings import KnownFailure, Settings
from texeltwin.reference.errors import Error, require

# What a value must be, in words and as a test.
_Rule = tuple[str, Callable[[Any], object]]
_TEXT: _Rule = ("a string that is not empty", lambda x: isinstance(x, str) and x.strip())
_TEXTS: _Rule = (
    "a string or a list of strings",
    lambda x: x and all(map(_TEXT[1], x if isinstance(x, list) else [x])),
)
_FLAG: _Rule = ("true or false", lambda x: isinstance(x, bool))
_COUNT: _Rule = ("a whole number above 0", lambda x: type(x) is int and x > 0)
_SECONDS: _Rule = ("a number above 0", lambda x: type(x) in (int, float) and x > 0)
_SETTINGS: Mapping[str, _Rule] = {
    "backend": _TEXT,
    "device": ("a device's number, or part of its name", lambda x: type(x) is int or _TEXT[1](x)),
    "shaders": _TEXT,
    "validate": _FLAG,
    "runner": _TEXT,
    "library": _TEXTS,
    "arithmetic": _TEXT,
    "timeout": ("a number above 0, up to a day", lambda x: _SECONDS[1](x) and x <= 86400),
    "cases": _TEXTS,
    "known-failures": (
        "a list of tables, each headed [[tool.texeltwin.known-failures]]",
        lambda x: isinstance(x, list) and all(isinstance(entry, dict) for entry in x),
    ),
    "seed": ("a whole number", lambda x: type(x) is int),
    "seconds": _SECONDS,
    "examples": _COUNT,
    "ops": _TEXTS,
    "sizes": (f"one of {', '.join(SIZES)}", lambda x: x in SIZES),
    "data": (f"one of {', '.join(DATA)}", lambda x: x in DATA),
    "workers": ('a whole number above 0, or "auto"', lambda x: x == "auto" or _COUNT[1](x)),
    "out": _TEXT,
    "shrink-seconds": ("a number, 0 or more", lambda x: type(x) in (int, float) and x >= 0),
    "max-findings": _COUNT,
}
_KNOWN: Mapping[str, _Rule] = {
    **dict.fromkeys(("case", "reason", "cause", "backend"), _TEXT),
    "device": ("part of a device's name, as a string", _TEXT[1]),
    "intermittent": _FLAG,
    "error": ("a number, 0 or more", lambda x: type(x) in (int, float) and x >= 0),
}


def _checked(table: Any, rules: Mapping[str, _Rule]) -> dict[str, Any]:
    require(isinstance(table, dict), "it must be a table")
    values = {}
    for typed, value in table.items():
        key = typed.replace("_", "-")
        if key not in rules:
            close = difflib.get_close_matches(key.lower(), rules, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(rules)}"
            raise Error(f"unknown key {typed!r}. {hint}")
        wanted, accepts = rules[key]
        require(accepts(value), f"{typed} must be {wanted}, not {value!r}")
        require(key not in values, f"{key} is given twice")
        values[key] = value.strip() if isinstance(value, str) else value
    return {key.replace("-", "_"): value for key, value in values.items()}


def _existing(path: Path, key: str, is_right: Callable[[Path], bool], what: str) -> Path:
    require(is_right(path), f"{key}: there is no {what} {path}")
    return path


def _known(number: int, table: Any, root: Path) -> KnownFailure:
    try:
        values = _checked(table, _KNOWN)
        for key in ("case", "reason"):
            require(key in values, f"it needs a {key}")
        values["case"] = str(_existing(root / values["case"], "case", Path.is_file, "file"))
    except Error as error:
        raise Error(f"known failure {number}: {error}") from None
    return KnownFailure(**values)


def _settings(table: Any, root: Path) -> Settings:
    def listed(x: str | list[str]) -> list[str]:
        return [x] if isinstance(x, str) else x

    readers: dict[str, Callable[[Any], Any]] = {
        "shaders": lambda x: _existing(root / x, "shaders", Path.is_dir, "folder"),
        "cases": lambda x: tuple(
            _existing(root / name, "cases", Path.exists, "file or folder") for name in listed(x)
        ),
        "library": lambda x: tuple(
            _existing(root / name, "library", Path.is_file, "file") for name in listed(x)
        ),
        "known_failures": lambda x: tuple(_known(*entry, root) for entry in enumerate(x, 1)),
        "ops": lambda x: tuple(listed(x)),
        "out": lambda x: root / x,
    }
    values = _checked(table, _SETTINGS)
    require(not (root / values.get("out", "")).is_file(), "out must be a folder, not a file")
    return Settings(**values | {key: readers[key](values[key]) for key in readers.keys() & values})


def find_pyproject(start: Path = Path()) -> tuple[Path, Any]:
    """The nearest pyproject.toml that has our table, in `start` or above it, and that table.

    If there is none, it gives the nearest such file or else a new one in `start`, and None.
    """
    files = []
    for folder in (here := start.resolve(), *here.parents):
        file = start / os.path.relpath(folder, here) / "pyproject.toml"  # It prints shorter so.
        if file.is_file():
            files.append(file)
            try:
                tools = tomllib.loads(file.read_text("utf-8-sig")).get("tool", {})
            except ValueError as error:
                raise Error(f"{file} is not valid TOML in UTF-8: {error}") from None
            if "texeltwin" in tools:
                return file, tools["texeltwin"]
    return files[0] if files else start / "pyproject.toml", None


def find_settings(start: Path = Path()) -> Settings:
    file, table = find_pyproject(start)
    try:
        return Settings() if table is None else _settings(table, file.parent)
    except Error as error:
        raise Error(f"[tool.texeltwin] in {file}: {error}") from None


def replay_command(path: Path, target: Target) -> str:
    """The command to replay a case, with each option that is not the default or the project's."""
    words, defaults = ["texeltwin", "replay", str(path)], (Target(), find_settings().target)
    for name, value in vars(target).items():
        if value is not None and any(value != getattr(x, name) for x in defaults):
            if isinstance(value, bool):
                words.append(f"--{name}" if value else f"--no-{name}")
            else:
                values = value if isinstance(value, tuple) else [value]
                words += [word for x in values for word in (f"--{name}", str(x))]
    return shlex.join(words)

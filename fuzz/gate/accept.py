"""Writes known failures into a project's pyproject.toml, and leaves the rest of it as it was."""

import codecs
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import AoT, InlineTable

from texeltwin.fuzz.gate.pyproject import find_pyproject
from texeltwin.fuzz.settings import KnownFailure, Settings
from texeltwin.reference.errors import require
from texeltwin.reference.files import write_atomically

_KEYS = ("known-failures", "known_failures")


def kept_path(case: Path, settings: Settings) -> Path:
    """Where a case is to stay: among the project's cases, since `findings` is seldom committed."""
    folders = [x for x in settings.cases if x.is_dir()]
    places = (*settings.cases, *(Path(x.case) for x in settings.known_failures))
    if not folders or any(case.resolve().is_relative_to(x.resolve()) for x in places):
        return case
    path = folders[0] / case.name
    require(not path.exists() or path.read_bytes() == case.read_bytes(), f"{path} is another case")
    return path


def add_known_failures(entries: Sequence[KnownFailure]) -> Path:
    """Add the entries, in place of any for the same case, backend and device. Gives the file."""
    file, _ = find_pyproject()
    data = file.read_bytes() if file.exists() else b""
    document, root = tomlkit.parse(re.sub("\r\n?", "\n", data.decode("utf-8-sig"))), file.parent
    table = document.setdefault("tool", tomlkit.table(True)).setdefault(
        "texeltwin", tomlkit.table(True)
    )
    key = next((x for x in _KEYS if x in table), _KEYS[0])
    listed = table.setdefault(
        key, tomlkit.array() if isinstance(table, InlineTable) else tomlkit.aot()
    )
    for entry in entries:
        fields: dict[str, Any] = {"case": Path(os.path.relpath(entry.case, root)).as_posix()}
        fields |= {x: getattr(entry, x) for x in ("cause", "error", "reason", "backend", "device")}
        own = Path(entry.case).resolve(), entry.backend, entry.device
        same = (
            x
            for x in listed
            if ((root / x["case"].strip()).resolve(), x.get("backend"), x.get("device")) == own
        )
        if is_new := (row := next(same, None)) is None:
            row = tomlkit.table() if isinstance(listed, AoT) else tomlkit.inline_table()
        row.pop("error", None)
        row.update({name: x for name, x in fields.items() if x is not None})
        if is_new:
            listed.append(row)
    text = tomlkit.dumps(document).replace("\n", "\r\n" if b"\r\n" in data else "\n")
    write_atomically(
        file,
        text.encode(
            "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8", "backslashreplace"
        ),
    )
    return file

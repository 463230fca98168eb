"""A user's folder of shaders, whose files replace the built-in ones of the same name."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from texeltwin.reference.errors import require
from texeltwin.shaders import BUILT_IN, shader_files

INCLUDE = re.compile(r'(?m)^[ \t]*#include "(.+)".*')
_SHADER_SUFFIXES = {".comp", ".glsl", ".hlsl", ".spv"}


def _texts(folder: Path) -> dict[str, str]:
    return {path.name: path.read_text("utf-8-sig", "replace") for path in shader_files(folder)}


def _with_includes(names: Collection[str], texts: Mapping[str, str]) -> set[str]:
    found, pending = set(names), list(names)
    while pending:
        new = set(INCLUDE.findall(texts.get(pending.pop(), ""))) - found
        found |= new
        pending += new
    return found


def _meant(path: Path, built_in: Collection[str]) -> str | None:
    """The built-in shader whose name this one most resembles."""
    name = path.name.lower().strip()
    same_stem = [x for x in built_in if Path(x).stem == name.partition(".")[0]]
    close = difflib.get_close_matches(name, same_stem or built_in, 1, 0 if same_stem else 0.8)
    return close[0] if close else None


def _misnamed(folder: Path, used: Collection[str], built_in: Collection[str]) -> Iterator[str]:
    """Files that look meant as shaders but would have no effect. Notes and backups may stay."""
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if str(name) in used or path.is_dir() or any(x.startswith(".") for x in name.parts):
            continue
        is_shader = path.suffix.lower() in _SHADER_SUFFIXES
        if is_shader or path.parent == folder:
            meant = _meant(path, built_in)
            if is_shader or (meant and meant not in used):
                yield f"{name} (did you mean {meant}?)" if meant else str(name)


def shader_texts(overlay: Path | None) -> dict[str, str]:
    """Every shader by name. A file of the overlay that would be ignored is an error."""
    built_in = _texts(BUILT_IN)
    if overlay is None:
        return built_in
    own = _texts(overlay)
    replacements = own.keys() & built_in.keys()
    misnamed = list(_misnamed(overlay, _with_includes(replacements, own) & own.keys(), built_in))
    require(
        not misnamed,
        f"these files in {overlay} replace no built-in shader, and no replacement includes them: "
        f"{', '.join(misnamed)}. Rename or remove them. The built-in shaders are in {BUILT_IN}",
    )
    require(replacements, f"{overlay} holds no file named like a shader in {BUILT_IN}")
    return built_in | own

"""Reads a `torch.export` archive, without unpickling or evaluating any of it."""

import contextlib
import functools
import re
import zipfile
from dataclasses import replace
from pathlib import Path

from texeltwin.formats.importer import choose_method, imported
from texeltwin.formats.pt2.archive import OLD_ARCHIVE, Archive
from texeltwin.formats.pt2.calls import has_rules_for, read_calls
from texeltwin.formats.unpacking import check_zip
from texeltwin.reference.errors import UnsupportedError, require
from texeltwin.reference.graph import Graph

# PyTorch stores entries as they are, so only a hostile archive grows much as it is unpacked.
_MAX_GROWTH = 20


def _graph(archive: Archive) -> Graph:
    if has_rules_for(archive):
        with contextlib.suppress(UnsupportedError):
            return imported(functools.partial(read_calls, archive))
    from texeltwin.formats.pt2.replay import replayed  # Importing PyTorch takes seconds.

    return replayed(archive)


def read_archive(path: Path, method: str | None) -> Graph:
    with zipfile.ZipFile(path) as file:
        names = file.namelist()
        models = [m for name in names if (m := re.fullmatch(r"(.*)models/([^/]+)\.json", name))]
        require(not any(x.endswith("serialized_exported_program.json") for x in names), OLD_ARCHIVE)
        require(models, "it is a zip file, but not from torch.export.save and not a saved case")
        check_zip(file, path.stat().st_size, _MAX_GROWTH)
        root = models[0][1]
        if f"{root}byteorder" in names:
            require(file.read(f"{root}byteorder") == b"little", "it is not little-endian")
        archive = Archive(file, root, choose_method([m[2] for m in models], method, "model"))
        guards, graph = archive.guards(), _graph(archive)
    return replace(graph, guards=tuple(dict.fromkeys([*guards, *graph.guards]))).validated()

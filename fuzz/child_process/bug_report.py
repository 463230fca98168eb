"""Asks a backend for the files that show a finding without texeltwin."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from texeltwin.formats.case import Case, load_case
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.stopwatch import Work, timed
from texeltwin.fuzz.verdicts.finding import FoundError
from texeltwin.reference.errors import UnsupportedError
from texeltwin.reference.files import write_atomically


def _files(case: Case, name: str, backend: Any) -> dict[str, bytes]:
    with timed(Work.SLOW):
        return dict(backend.bug_report(case.graph, [x for x in case.steps if x is not None], name))


def bug_report(child: ChildProcess, case: Path) -> dict[str, bytes]:
    """The files by name, or none if the backend cannot confirm the saved case's finding."""
    try:
        return child.call(_files, load_case(case), case.stem)
    except (FoundError, UnsupportedError):  # The case may crash the hook too.
        return {}


def write_beside(case: Path, files: Mapping[str, bytes]) -> list[Path]:
    paths = [case.with_name(Path(name).name) for name in files]
    for path, data in zip(paths, files.values()):
        write_atomically(path, data)
    return paths

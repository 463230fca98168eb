from pathlib import Path
from typing import Annotated

import typer

from texeltwin.cli import args
from texeltwin.fuzz.printable import one_line
from texeltwin.fuzz.settings import KnownFailure, Settings


def accept(
    context: typer.Context,
    paths: Annotated[
        list[Path], typer.Argument(exists=True, help="Saved cases, or folders of them.")
    ],
    reason: Annotated[str, typer.Option(help="Why these failures are let through.")],
    backend: args.Backend = Settings.backend,
    device: args.Device = None,
    shaders: args.Shaders = None,
    validate: args.Validate = False,
    runner: args.Runner = None,
    library: args.Library = None,
    arithmetic: args.Arithmetic = None,
    timeout: args.Timeout = Settings.timeout,
) -> None:
    """List findings as known failures in pyproject.toml."""
    from dataclasses import replace

    from texeltwin.cli.parsing import case_files, typed_settings
    from texeltwin.fuzz.child_process import ChildProcess
    from texeltwin.fuzz.gate.accept import add_known_failures, kept_path
    from texeltwin.fuzz.gate.pyproject import find_settings
    from texeltwin.fuzz.gate.replay import Gate
    from texeltwin.reference.errors import Error, require
    from texeltwin.reference.files import write_atomically

    require(reason.strip(), "--reason must say why")
    settings, files, entries = typed_settings(context), case_files(paths), []
    # A failure of another backend than the project's must not be looked for on the project's.
    own = None if settings.backend == find_settings().backend else settings.backend
    with ChildProcess(settings.target, settings.timeout) as child:
        for file, outcome in zip(
            files, Gate(child, replace(settings, known_failures=())).replay_all(files)
        ):
            if not (finding := outcome.finding):
                raise Error(
                    outcome.detail
                    or f"{file} passes on {child.info.description}, so nothing was listed"
                )
            error = finding.error and float(f"{finding.error:.3g}")
            path = str(kept_path(file, settings))
            entries.append(KnownFailure(path, reason.strip(), finding.cause, own, error=error))
    for file, entry in zip(files, entries):
        if not Path(entry.case).exists():
            write_atomically(Path(entry.case), file.read_bytes())
        print(f"{one_line(entry.case)}: {one_line(entry.cause)}")
    print(f"Listed {len(entries)} in {one_line(add_known_failures(entries))}")

import time
from pathlib import Path
from typing import Annotated

import typer

from texeltwin.cli import args
from texeltwin.fuzz.printable import one_line
from texeltwin.fuzz.settings import Settings
from texeltwin.reports.output import Status, write_json


def replay(
    context: typer.Context,
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            exists=True, help="Saved cases, or folders of them.  [default: from pyproject.toml]"
        ),
    ] = None,
    backend: args.Backend = Settings.backend,
    device: args.Device = None,
    shaders: args.Shaders = None,
    validate: args.Validate = False,
    runner: args.Runner = None,
    library: args.Library = None,
    arithmetic: args.Arithmetic = None,
    timeout: args.Timeout = Settings.timeout,
    json: args.Json = None,
    junit: args.Junit = None,
    markdown: args.Markdown = None,
) -> None:
    """Run saved cases again: the regression gate."""
    from texeltwin.cli.parsing import case_files, require_writable, typed_settings
    from texeltwin.fuzz.child_process import ChildProcess
    from texeltwin.fuzz.gate.replay import Gate, Grade, Outcome
    from texeltwin.fuzz.verdicts.tally import Tally
    from texeltwin.reference.errors import require
    from texeltwin.reports.summary import Summary, by_grade, counted

    settings = typed_settings(context)
    files = case_files(paths or [*settings.cases, *(Path(x.case) for x in settings.known_failures)])
    require_writable(json, junit, markdown)
    start, devices, outcomes = time.monotonic(), [], []
    try:
        with ChildProcess(settings.target, settings.timeout) as child:
            devices.append(child.info.description)
            print(f"Replaying on {child.info.description}", flush=True)
            for file, outcome in zip(files, Gate(child, settings).replay_all(files)):
                outcomes.append(outcome)
                is_good = outcome.grade in (Grade.PASSED, Grade.KNOWN)
                line = f"{outcome.grade if is_good else outcome.grade.upper()} {one_line(file)}"
                if outcome.tally.weak or outcome.tally.unjudged:
                    line += f": {outcome.tally.summary}"
                print(f"{line}\n  {outcome.detail}" if outcome.detail else line, flush=True)
    except BaseException as error:  # The reports of a gate that could not run must not look clean.
        why = str(error) or "interrupted"
        outcomes += [Outcome(str(file), Grade.NOT_RUN, why) for file in files[len(outcomes) :]]
        raise
    finally:
        total = Tally.total(x.tally for x in outcomes)
        facts = [total.summary, counted(outcomes)]
        print(*facts, sep="\n")
        plain = by_grade(outcomes)
        write_json(json, {"devices": devices, **plain, **total.element_counts})
        summary = Summary("replay", devices, facts, outcomes, time.monotonic() - start)
        summary.write(junit, markdown)
    require(not plain["not_run"], "\n".join(plain["not_run"].values()))
    raise typer.Exit(Status.FINDINGS if plain["findings"] or plain["fixed"] else Status.CLEAN)

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from texeltwin.cli.common import (
    BackendOption,
    DeviceOption,
    JsonOption,
    ShadersOption,
    Status,
    TimeoutOption,
    ValidateOption,
    write_json,
)


def replay(
    paths: Annotated[
        list[Path], typer.Argument(exists=True, help="Saved cases, or folders of them.")
    ],
    backend: BackendOption = "vulkan",
    device: DeviceOption = None,
    shaders: ShadersOption = None,
    validate: ValidateOption = False,
    timeout: TimeoutOption = 30,
    json: JsonOption = None,
) -> None:
    """Run saved cases again: the regression gate."""
    from texeltwin.backends.registry import Target
    from texeltwin.formats.case import SUFFIX, load_case
    from texeltwin.fuzz.worker import Worker
    from texeltwin.reference.errors import Error, require

    files = [
        file
        for path in paths
        for file in (sorted(path.rglob(f"*{SUFFIX}")) if path.is_dir() else [path])
    ]
    require(files, f"no {SUFFIX} files in {', '.join(map(str, paths))}")
    findings: list[dict[str, Any]] = []
    passed, not_run = [], {}
    with Worker(Target(backend, device, shaders, validate), timeout) as worker:
        print(f"Replaying on {worker.description}")
        for file in dict.fromkeys(files):
            try:
                case = load_case(file)
            except Error as error:
                not_run[str(file)] = str(error)
                continue
            verdict = worker.judge(case)
            if verdict.finding:
                findings.append({**asdict(verdict.finding), "case": str(file)})
                print(f"FAILED {file}\n  {verdict.finding}")
            elif verdict.unsupported:
                not_run[str(file)] = f"{file} is not supported: {verdict.unsupported}"
            else:
                passed.append(str(file))
                print(f"passed {file}")
    print(
        f"{len(passed)} passed, {len(findings)} failed"
        + f", {len(not_run)} not run" * bool(not_run)
    )
    write_json(
        json,
        {
            "devices": [worker.description],
            "passed": passed,
            "findings": findings,
            "not_run": not_run,
        },
    )
    require(not not_run, "\n".join(not_run.values()))
    raise typer.Exit(Status.FINDINGS if findings else Status.CLEAN)

"""A finding as Markdown, to paste into the issue tracker of the runtime that it is in."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from texeltwin.fuzz.printable import printable
from texeltwin.reference.files import write_atomically
from texeltwin.reports.finding import FindingView
from texeltwin.reports.summary import markdown_text


def _code(text: str, language: str = "") -> str:
    """A fence longer than any run of backticks in the text, which so stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _public(replay: str) -> str:
    """The command without the user's folders and hosts."""
    program, command, case, *options = shlex.split(replay)
    for i, option in enumerate(options[:-1]):
        if option in ("--runner", "--library", "--shaders"):
            options[i + 1] = option[2:].upper()
    return shlex.join([program, command, Path(case).name, *options])


def _markdown(view: FindingView, devices: Sequence[str]) -> str:
    assert view.case and view.path  # noqa: PT018
    finding = view.finding
    title, _, details = str(finding).partition("\n")
    facts = [f"Severity: {finding.rank}", *(f"On {device}" for device in devices)]
    if len(view.case.steps) > 1 and finding.step:
        facts.append(f"It goes wrong in run {finding.step + 1} of one loaded program")
    parts = [
        f"## {markdown_text(title)}",
        "\n".join(f"- {markdown_text(fact)}" for fact in facts),
        _code(re.sub(r"^  ", "", details, flags=re.MULTILINE)),
        "### The model in PyTorch\n\nThis prints the right outputs.",
        _code(view.pytorch, "python"),
        "### Its tensors at their largest",
        _code("\n".join(line for line, _ in view.graph_lines())),
        "### To reproduce it",
    ]
    if view.files:
        parts.append(markdown_text(f"Attach {', '.join(x.name for x in view.files)}."))
        parts.append(_code(view.script_command(lambda x: x.name), "sh"))
    parts += [
        markdown_text(f"With texeltwin, which found it, and {view.path.name}:"),
        _code(_public(view.replay), "sh"),
    ]
    return "\n\n".join(parts) + "\n"


def write_bug_reports(views: Sequence[FindingView], devices: Sequence[str]) -> None:
    for view in views:
        if view.markdown_path:
            write_atomically(view.markdown_path, printable(_markdown(view, devices)).encode())

"""A campaign or a replay as JUnit XML and as Markdown, and a replay as JSON."""

import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from texeltwin.fuzz.gate.replay import Grade, Outcome
from texeltwin.fuzz.printable import printable
from texeltwin.reference.files import write_atomically

_ELEMENTS = {
    Grade.FAILED: "failure",
    Grade.FIXED: "failure",
    Grade.KNOWN: "skipped",  # As pytest reports an expected failure.
    Grade.NOT_RUN: "error",
}


def markdown_text(text: str) -> str:
    """The text as one line of Markdown, with its special characters escaped."""
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(text.split()))


def counted(outcomes: Sequence[Outcome]) -> str:
    counts = Counter(x.grade for x in outcomes)
    shown = [x for x in Grade if counts[x] or x in (Grade.PASSED, Grade.FAILED)]
    return ", ".join(f"{counts[grade]} {grade}" for grade in shown)


def by_grade(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """A replay's outcomes, as its JSON has them."""

    def details(grade: Grade) -> dict[str, str]:
        return {x.name: x.detail for x in outcomes if x.grade == grade}

    return {
        "passed": list(details(Grade.PASSED)),
        "findings": [
            {**x.finding.plain(), "case": x.name}
            for x in outcomes
            if x.finding and x.grade == Grade.FAILED
        ],
        "known": details(Grade.KNOWN),
        "fixed": list(details(Grade.FIXED)),
        "not_run": details(Grade.NOT_RUN),
    }


@dataclass(frozen=True)
class Summary:
    command: str
    devices: Sequence[str]
    # Sentences on the run as a whole.
    facts: Sequence[str]
    outcomes: Sequence[Outcome]
    seconds: float

    def junit(self) -> str:
        counts = Counter(_ELEMENTS.get(x.grade) for x in self.outcomes)
        root = ElementTree.Element("testsuites")
        suite = ElementTree.SubElement(
            root,
            "testsuite",
            name=f"texeltwin {self.command}",
            tests=str(len(self.outcomes)),
            failures=str(counts["failure"]),
            errors=str(counts["error"]),
            skipped=str(counts["skipped"]),
            time=f"{self.seconds:.3f}",
        )
        properties = ElementTree.SubElement(suite, "properties")
        for device in self.devices:
            ElementTree.SubElement(properties, "property", name="device", value=device)
        for outcome in self.outcomes:
            test = ElementTree.SubElement(
                suite,
                "testcase",
                classname=f"texeltwin.{self.command}",
                name=outcome.name,
                time=f"{outcome.seconds:.3f}",
            )
            if tag := _ELEMENTS.get(outcome.grade):
                message = outcome.detail.partition("\n")[0]
                ElementTree.SubElement(test, tag, message=message).text = outcome.detail
        ElementTree.SubElement(suite, "system-out").text = "\n".join(self.facts)
        for element in root.iter():  # Its writer would hide a carriage return in a reference.
            element.attrib = {name: printable(x) for name, x in element.items()}
        ElementTree.indent(root)
        return ElementTree.tostring(root, "unicode") + "\n"

    def markdown(self) -> str:
        bad = [x for x in self.outcomes if x.grade not in (Grade.PASSED, Grade.KNOWN)]
        facts = [*(f"On {device}" for device in self.devices), *self.facts]
        parts = [
            f"## texeltwin {self.command}: {'failed' if bad else 'passed'}",
            "\n".join(f"- {markdown_text(fact)}" for fact in facts),
        ]
        for x in bad:
            parts += [f"### {x.grade.capitalize()}: {markdown_text(x.name)}"]
            parts += [textwrap.indent(printable(x.detail), "    ")]
        if known := [x for x in self.outcomes if x.grade == Grade.KNOWN]:
            rows = (f"| {markdown_text(x.name)} | {markdown_text(x.detail)} |" for x in known)
            parts += ["\n".join(["| Known failure | Reason |", "|---|---|", *rows])]
        return "\n\n".join(parts) + "\n"

    def write(self, junit: Path | None, markdown: Path | None) -> None:
        for path, text in ((junit, self.junit), (markdown, self.markdown)):
            if path:
                write_atomically(path, printable(text()).encode())

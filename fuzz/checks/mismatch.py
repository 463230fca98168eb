"""What the checks for users' own tests raise when the thing under test is wrong."""

from collections.abc import Iterator

import numpy as np

from texeltwin.formats.case import Case
from texeltwin.fuzz.verdicts.finding import Finding


def data_lines(case: Case, step: int) -> Iterator[str]:
    arguments = (case.steps[step] or ()) if case.steps else ()
    given = {x.name: array for x, array in zip(case.graph.inputs, arguments)}
    for name, array in {**given, **case.graph.constants}.items():
        values = np.array2string(np.ravel(array), 100, threshold=12, separator=", ")
        yield f"{name} of shape {np.shape(array)} = {values}"


class Mismatch(AssertionError):
    """A check has failed. An `Error` would mean that it could not be made."""

    def __init__(self, finding: Finding, *details: str, case: Case | None = None) -> None:
        if case:
            details = (str(case.graph), *data_lines(case, finding.step), *details)
        lines = (line for detail in details for line in detail.splitlines())
        super().__init__("\n  ".join([str(finding), *lines]))
        self.finding, self.case = finding, case

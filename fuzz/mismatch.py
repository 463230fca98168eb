"""What the checks for users' own tests raise when the thing under test is wrong."""

from texeltwin.formats.case import Case
from texeltwin.fuzz.findings import Finding


class Mismatch(AssertionError):
    """Not an `Error`: that means that the check could not be made, and this that it failed."""

    def __init__(self, finding: Finding, *details: str, case: Case | None = None) -> None:
        lines = (line for detail in details for line in detail.splitlines())
        super().__init__("\n  ".join([str(finding), *lines]))
        self.finding, self.case = finding, case

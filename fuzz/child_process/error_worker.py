"""Runs a failing case again for its error map, in a child, so that a crash costs only the map."""

from collections.abc import Mapping
from typing import ClassVar

from texeltwin.formats.case import Case
from texeltwin.fuzz.child_process.worker import Worker, serve
from texeltwin.fuzz.judge import judge
from texeltwin.fuzz.verdicts.error_map import ErrorMap
from texeltwin.fuzz.verdicts.finding import Finding, Kind
from texeltwin.reference.protocol import Backend


def has_map(finding: Finding) -> bool:
    return finding.kind in (Kind.WRONG_VALUE, Kind.WRONG_LAYOUT) and bool(finding.value)


class ErrorWorker(Worker):
    # A model's node may be large enough for every core.
    environment: ClassVar[Mapping[str, str]] = {}

    def error_map(self, case: Case) -> ErrorMap | str:
        """Or else why there is none."""
        self.send(case)
        answer: ErrorMap | Finding | str = self._receive(self._timeout)
        return (
            f"the backend {answer.kind} on a second run" if isinstance(answer, Finding) else answer
        )


def _error_map(case: Case, backend: Backend) -> ErrorMap | str:
    maps: list[ErrorMap] = []
    judge(case, backend, show=maps.append)
    return maps[0] if maps else "the fault did not repeat on a second run"


if __name__ == "__main__":
    serve(lambda case, backend, _: _error_map(case, backend))

"""A worker for one large case: it reports each node as it goes, and may use every core."""

from collections.abc import Mapping
from typing import Any, ClassVar

from texeltwin.formats.case import Case
from texeltwin.fuzz.child_process.worker import Worker, serve
from texeltwin.fuzz.judge import judge
from texeltwin.fuzz.judge.comparison import Listener
from texeltwin.fuzz.verdicts.node_result import NodeResult
from texeltwin.fuzz.verdicts.verdict import Verdict


class CheckWorker(Worker):
    environment: ClassVar[Mapping[str, str]] = {}
    _on_row: Listener | None = None

    def _receive(self, timeout: float) -> Any:
        while isinstance(answer := super()._receive(timeout), NodeResult):
            if self._on_row:
                self._on_row(answer)
        return answer

    def watch(self, case: Case, on_row: Listener) -> Verdict:
        self._on_row = on_row
        try:
            return self.judge(case)
        finally:
            self._on_row = None


if __name__ == "__main__":
    serve(lambda case, backend, pipe: judge(case, backend, pipe.send))

"""The pytest plugin that makes an xdist worker run batches for `distributed.py`."""

import contextlib
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from texeltwin.fuzz.campaign.fingerprint import differences, fingerprint
from texeltwin.fuzz.campaign.runner import Campaign, Runner
from texeltwin.fuzz.child_process.worker import Worker
from texeltwin.reference.errors import Error, require


class _Batch(pytest.Item):
    numbers: range
    work: Callable[["_Batch"], None]

    def runtest(self) -> None:
        self.work(self)


class _Station(contextlib.ExitStack):
    """One xdist worker's child process and runner, which last from batch to batch."""

    def __init__(self, work: dict[str, Any]) -> None:
        super().__init__()
        self._campaign = Campaign.from_plain(work["campaign"])
        self._fingerprint = work["fingerprint"]
        self._runner: Runner | None = None
        # The controller's folder of shaders may not be on this host.
        self._folder = self.enter_context(tempfile.TemporaryDirectory())
        for name, data in work["shaders"].items():
            Path(self._folder, name).write_bytes(data)

    def _worker(self) -> Worker:
        campaign, target = self._campaign, self._campaign.target
        here = replace(target, shaders=target.shaders and Path(self._folder))
        what = differences(self._fingerprint, fingerprint(replace(campaign, target=here)))
        require(not what, f"this host and the controller differ in {what}")
        # An empty message fails once the controller has gone, which ends the wait for a hung child.
        return self.enter_context(Worker(here, campaign.timeout, lambda: self._send({})))

    def run(self, batch: _Batch) -> None:
        self._batch, campaign = batch, self._campaign
        target = campaign.target
        try:
            with contextlib.ExitStack() as on_error:
                on_error.push(self)  # The child may be hung, so it must not be waited for.
                self._runner = self._runner or Runner(campaign, self._worker(), self._send)
                self._runner.run(batch.numbers)
                on_error.pop_all()
        except Exception as error:
            text = str(error) if isinstance(error, Error) else traceback.format_exc()
            text = text.replace(self._folder, str(target.shaders))
            self._send({"error": type(error).__name__, "text": text})
            pytest.exit(text)

    def _send(self, message: dict[str, Any]) -> None:
        batch = self._batch
        report = pytest.TestReport(
            batch.nodeid, batch.location, {}, "passed", None, "call", message=message
        )
        batch.ihook.pytest_runtest_logreport(report=report)


def pytest_collection(session: Any) -> bool:
    """Items that come from no file have the same names on every host."""
    work = session.config.workerinput["texeltwin"]
    station = _Station(work)
    session.config.add_cleanup(station.close)
    for number, numbers in enumerate(work["batches"]):
        batch = _Batch.from_parent(session, name=str(number), nodeid=str(number))
        batch.numbers, batch.work = range(*numbers), station.run
        session.items.append(batch)
    session.config.hook.pytest_collection_finish(session=session)
    return True


def pytest_internalerror() -> bool:
    """The controller reports these. If it has gone, after Ctrl-C, there is nothing to say."""
    return True

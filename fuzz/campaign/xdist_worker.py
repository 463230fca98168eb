"""The pytest plugin that makes an xdist worker run batches for `xdist_controller.py`."""

import contextlib
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from texeltwin.fuzz.campaign.fingerprint import differences, fingerprint
from texeltwin.fuzz.campaign.messages import Message
from texeltwin.fuzz.campaign.runner import Runner
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.generate.seeded import keep_hypothesis_files_in_cache
from texeltwin.fuzz.settings import Settings
from texeltwin.reference.errors import Error, require


class _Batch(pytest.Item):
    numbers: range
    work: Callable[["_Batch"], None]

    def runtest(self) -> None:
        self.work(self)


class _Worker(contextlib.ExitStack):
    """One xdist worker's child process and runner, which last from batch to batch."""

    def __init__(self, work: dict[str, Any]) -> None:
        super().__init__()
        self._settings = Settings.from_plain(work["settings"])
        self._fingerprint = work["fingerprint"]
        self._runner: Runner | None = None
        # The controller's folder of shaders may not be on this host.
        self._folder = self.enter_context(tempfile.TemporaryDirectory())
        for name, data in work["shaders"].items():
            Path(self._folder, name).write_bytes(data)

    def _start_child(self) -> ChildProcess:
        settings = self._settings
        target = replace(settings.target, shaders=settings.shaders and Path(self._folder))
        what = differences(self._fingerprint, fingerprint(target))
        require(not what, f"this host and the controller differ in {what}")
        # An empty message fails once the controller has gone, which ends the wait for a hung child.
        return self.enter_context(ChildProcess(target, settings.timeout, lambda: self._send({})))

    def run(self, batch: _Batch) -> None:
        self._batch, settings = batch, self._settings
        try:
            with contextlib.ExitStack() as on_error:
                on_error.push(self)  # The child may be hung, so it must not be waited for.
                self._runner = self._runner or Runner(settings, self._start_child(), self._send)
                self._runner.run(batch.numbers)
                on_error.pop_all()
        except Exception as error:
            text = str(error) if isinstance(error, Error) else traceback.format_exc()
            text = text.replace(self._folder, str(settings.shaders))
            self._send({"error": (type(error).__name__, text)})
            pytest.exit(text)

    def _send(self, message: Message) -> None:
        batch = self._batch
        report = pytest.TestReport(
            batch.nodeid, batch.location, {}, "passed", None, "call", message=message
        )
        batch.ihook.pytest_runtest_logreport(report=report)


def pytest_collection(session: Any) -> bool:
    """Make an item for each batch. Coming from no file, they have the same IDs on every host."""
    work = session.config.workerinput["texeltwin"]
    keep_hypothesis_files_in_cache()
    worker = _Worker(work)
    session.config.add_cleanup(worker.close)
    for number, numbers in enumerate(work["batches"]):
        batch = _Batch.from_parent(session, name=str(number), nodeid=str(number))
        batch.numbers, batch.work = range(*numbers), worker.run
        session.items.append(batch)
    session.config.hook.pytest_collection_finish(session=session)
    return True


def pytest_internalerror() -> bool:
    """Print nothing: the controller reports the error, unless Ctrl-C has ended it."""
    return True

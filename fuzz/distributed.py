"""A campaign as pytest items, which pytest-xdist deals out. This is their plugin and their module.

Workers talk back through test reports, which xdist forwards as they are made.
"""

import contextlib
import io
import os
import pickle
import tempfile
from collections.abc import Iterator
from typing import Any

import pytest

from texeltwin.fuzz.batches import Campaign, Runner, Send
from texeltwin.fuzz.worker import Worker
from texeltwin.reference import errors


class _Controller:
    def __init__(self, campaign: Campaign, items: int, receive: Send) -> None:
        self._work, self._receive = (campaign, items), receive
        self.error: Exception | None = None

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["texeltwin"] = pickle.dumps(self._work)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        message = getattr(report, "message", {})
        try:
            if "error" in message:
                raise getattr(errors, message["error"], errors.Error)(message["text"])
            if report.failed:
                raise errors.Error(f"a worker failed: {report.longreprtext}")
            if message:
                self._receive(message)
        except (errors.Error, OSError) as error:
            self.error = self.error or error


def spread(campaign: Campaign, workers: int, receive: Send) -> None:
    # Timed campaigns have no last batch, so each worker gets one item that takes every n-th.
    controller = _Controller(campaign, campaign.batches or workers, receive)
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()) as log:
        # Nothing of the user's own pytest set-up may apply.
        isolation = [
            "--disable-plugin-autoload",
            "--noconftest",
            "-c",
            os.devnull,
            "--rootdir",
            root,
        ]
        plugins = ["-p", "xdist.plugin", "-p", "no:cacheprovider", "--assert=plain"]
        spreading = [f"-n{workers}", "--maxschedchunk=1", "-x", "--pyargs", __name__]
        os.environ.pop("PYTEST_ADDOPTS", None)
        status = pytest.main([*isolation, *plugins, *spreading], [controller])
    if controller.error:
        raise controller.error
    if status == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
    if status != pytest.ExitCode.OK:
        raise errors.Error(f"the workers could not run:\n{log.getvalue()}")


def _work(config: Any) -> tuple[Campaign, int]:
    campaign, items = pickle.loads(config.workerinput["texeltwin"])
    return campaign, items


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    metafunc.parametrize("batch", range(_work(metafunc.config)[1]))


class _Station:
    """One xdist worker's child process and runner, which last from item to item."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._runner: Runner | None = None

    def run(self, item: pytest.Item, batch: int) -> None:
        self._item = item
        campaign, items = _work(item.config)
        try:
            if self._runner is None:
                worker = self._stack.enter_context(Worker(campaign.target, campaign.timeout))
                self._runner = Runner(campaign, worker, self._send)
            self._runner.run(batch, items)
        except errors.Error as error:
            self._send({"error": type(error).__name__, "text": str(error)})
            raise

    def _send(self, message: dict[str, Any]) -> None:
        item = self._item
        report = pytest.TestReport(
            item.nodeid, item.location, {}, "passed", None, "call", message=message
        )
        item.ihook.pytest_runtest_logreport(report=report)


@pytest.fixture(scope="session")
def station() -> Iterator[_Station]:
    with contextlib.ExitStack() as stack:
        yield _Station(stack)


def test_batch(batch: int, station: _Station, request: pytest.FixtureRequest) -> None:
    station.run(request.node, batch)

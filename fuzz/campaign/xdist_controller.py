"""A campaign's batches as pytest items, which pytest-xdist deals out over its gateways.

The controller is here, and its workers load `xdist_worker.py`. They talk back through test reports,
which xdist forwards as they are made.
"""

import contextlib
import math
import os
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import execnet
import pytest

from texeltwin.fuzz.campaign.fingerprint import fingerprint
from texeltwin.fuzz.campaign.messages import Message, Send
from texeltwin.fuzz.campaign.runner import case_numbers
from texeltwin.fuzz.settings import Settings
from texeltwin.reference import errors
from texeltwin.reference.errors import Error, require
from texeltwin.reference.layout import ceil_div
from texeltwin.shaders import shader_files

_BATCH_SIZE = 100
# Every worker holds an item for each batch, and each is dealt out even after the time is up.
_MAX_BATCHES = 1000
_SESSION = [
    # Nothing of the user's own pytest set-up may apply.
    "--disable-plugin-autoload",
    "--noconftest",
    f"--config-file={os.devnull}",
    "--assert=plain",
    "--capture=no",
    *("-p", "no:cacheprovider", "-p", "no:terminal", "-p", "no:faulthandler"),
    *("-p", "xdist.plugin", "-p", "texeltwin.fuzz.campaign.xdist_worker"),
    "--dist=load",
    "--maxschedchunk=1",
    # To restart a worker, xdist would call its host again, and give up on all if that is gone.
    "--max-worker-restart=0",
]


def batches(settings: Settings, workers: int) -> list[range]:
    numbers = case_numbers(settings)
    if settings.examples is None:  # There is no last case, so each worker takes every n-th.
        return [numbers[i::workers] for i in range(workers)]
    length = max(_BATCH_SIZE, ceil_div(len(numbers), _MAX_BATCHES))
    length = min(length, ceil_div(len(numbers), workers))
    return [numbers[i : i + length] for i in range(0, len(numbers), length)]


def parse_gateways(texts: Iterable[str]) -> list[str]:
    """A gateway for each worker, from xdist's `--tx` syntax."""
    gateways = []
    for text in texts:
        match = re.fullmatch(
            r"(?:([1-9]\d*)\*)?((popen|ssh=[^/]+|socket=[^/:]+:\d+)(//[a-z][^=/]*=.+)?)",
            text.strip(),
        )
        if not match:
            raise Error(f"--tx {text}: give ssh=HOST, socket=HOST:PORT or popen, as in 4*ssh=gpu1")
        gateways += [match[2]] * int(match[1] or 1)
    sockets = [x.split("//")[0] for x in gateways if x.startswith("socket=")]
    require(len(set(sockets)) == len(sockets), "--tx: a socket server takes only one worker")
    return gateways


class Controller:
    """A pytest plugin that tracks the batches left to run, and the workers still alive."""

    def __init__(self, settings: Settings, gateways: Sequence[str], receive: Send) -> None:
        self._settings, self._receive = settings, receive
        self._fingerprint = fingerprint(settings.target)
        self._batches = batches(settings, len(gateways))
        self._survivors = list(gateways)
        self._is_first = True
        self._error: Exception | None = None

    def run(self) -> None:
        """If workers die, a new session gives what they left undone to the others."""
        end = time.monotonic() + (self._settings.seconds or math.inf)
        while self._batches and (left := end - time.monotonic()) > 0:
            require(self._survivors, "every worker was lost")
            self._settings = replace(self._settings, seconds=left)
            self._run_session()
            self._batches, self._is_first = [x for x in self._batches if x], False

    def _run_session(self) -> None:
        self._gateways = list(self._survivors)
        self._nodes: list[Any] = []
        self._has_lost = False
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("PYTEST_ADDOPTS", raising=False)
            status = pytest.main([*_SESSION, *(f"--tx={x}" for x in self._gateways)], [self])
        if self._error:
            raise self._error
        if status == pytest.ExitCode.INTERRUPTED:
            raise KeyboardInterrupt
        require(
            status == pytest.ExitCode.OK or self._has_lost,
            f"the workers could not run: pytest's exit status is {status}",
        )

    def _stop(self, error: Exception) -> NoReturn:
        self._error = self._error or error
        pytest.exit(str(error))

    def _lose(self, gateway: str) -> None:
        self._has_lost = True
        self._survivors.remove(gateway)
        self._receive({"lost": [gateway]})

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, config: Any, specs: Sequence[execnet.XSpec]) -> None:
        # Each host has its own texeltwin, so xdist need not copy pytest to a new folder there.
        config.pluginmanager.getplugin("dsession").nodemanager.roots.clear()
        for spec, gateway in zip(specs, self._gateways):
            spec.chdir = execnet.XSpec(gateway).chdir
        self._names = {spec.id: gateway for spec, gateway in zip(specs, self._gateways)}

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        settings = replace(self._settings, device=node.gateway.spec.device or self._settings.device)
        overlay = shader_files(settings.shaders) if settings.shaders else []
        node.workerinput["texeltwin"] = {
            "settings": settings.plain(),
            "fingerprint": self._fingerprint,
            "shaders": {path.name: path.read_bytes() for path in overlay},
            "batches": [(x.start, x.stop, x.step) for x in self._batches],
        }
        self._nodes.append(node)

    def pytest_runtest_logreport(self, report: Any) -> None:
        message: Message = getattr(report, "message", Message())
        batch = self._batches[number := int(report.nodeid)]
        if "error" in message:
            gateway, (kind, text) = self._names[report.node.gateway.id], message["error"]
            where = "" if gateway == "popen" else f"on {gateway}: "
            self._stop(getattr(errors, kind, Error)(where + text))
        if "next" in message:
            self._batches[number] = range(message["next"], batch.stop, batch.step)
        if report.passed and report.when == "teardown":
            self._batches[number] = range(0)
        try:
            self._receive(message)
        except OSError as error:
            self._stop(error)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        gateway = self._names[node.gateway.id]
        if error == "keyboard-interrupt":
            raise KeyboardInterrupt
        if isinstance(error, execnet.RemoteError):  # It is alive, and cannot do the job.
            why = str(error).strip().splitlines()[-1]
            self._stop(Error(f"cannot run texeltwin on {gateway}. Is it installed there? {why}"))
        if error:
            self._lose(gateway)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        """A worker that is still busy stops at its next report. Otherwise execnet would wait for
        it, and then end its process, which may be a server."""
        for node in self._nodes:
            with contextlib.suppress(OSError):
                node.channel.close()

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> bool:
        unreached = self._gateways[len(self._nodes) :]
        for node in self._nodes if unreached else ():
            node.ensure_teardown()  # A session that never started is never finished.
        if unreached and self._is_first:
            self._error = Error(f"cannot start a worker on {unreached[0]}: {excinfo.exconly()}")
        elif unreached:
            self._lose(unreached[0])
        # When workers die together, xdist may hand the work of one to another.
        elif not (self._has_lost and isinstance(excinfo.value, OSError)):
            self._error = self._error or Error(f"the workers failed: {excinfo.exconly()}")
        return True

"""Calls functions on a backend in a child process, so that a crash or a hang is only a finding."""

import contextlib
import functools
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Any, NamedTuple, Self

from texeltwin.backends.registry import Target
from texeltwin.backends.support import BackendInfo
from texeltwin.formats.case import Case
from texeltwin.fuzz import stopwatch
from texeltwin.fuzz.child_process.prefetch import prefetch
from texeltwin.fuzz.child_process.process_group import ProcessGroup
from texeltwin.fuzz.judge import judge
from texeltwin.fuzz.judge.comparison import Listener
from texeltwin.fuzz.settings import Settings
from texeltwin.fuzz.stopwatch import Work
from texeltwin.fuzz.verdicts.finding import Finding, FoundError, Kind
from texeltwin.fuzz.verdicts.tally import Tally
from texeltwin.fuzz.verdicts.verdict import Verdict
from texeltwin.reference.errors import DeviceError, Error, OracleError

# A mobile driver can take half a minute over one pipeline, so slow work gets this many timeouts.
_SLOW_TIMEOUTS = 10
_JUDGING_SECONDS = 3600.0
_START_TIMEOUT = 120.0
# A runtime may keep every pipeline that it has compiled, which takes gigabytes by then.
_CALLS_PER_FORK = 20_000
# On small tensors, the threads of lavapipe and of BLAS cost more than they give.
_ONE_THREAD = {"LP_NUM_THREADS": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class News(NamedTuple):
    """What a function in the child has passed to its `listener`."""

    item: Any


def _last_words(log: str) -> list[str]:
    """The lines around the start of faulthandler's report, or else the last few."""
    before, fatal, after = log.partition("Fatal Python error")
    shown = 2 if fatal else 6
    return [*before.strip().splitlines()[-shown:], *filter(None, (fatal + after).splitlines()[:6])]


class ChildProcess:
    """A child lives for many calls. After a crash, a hang or a lost device, a new one starts."""

    def __init__(
        self,
        target: Target,
        timeout: float = Settings.timeout,
        waiting: Callable[[], object] = lambda: None,
        threads: bool = False,
    ) -> None:
        """`waiting` is called a few times a second while the child is busy, and may raise.

        `threads` lets the child use every core, which pays only on large tensors.
        """
        self._target, self._timeout, self._waiting = target, timeout, waiting
        self._environment = {} if threads else _ONE_THREAD
        self._process: ProcessGroup | None = None
        # If the child serves from forks of itself: the pipe to the original.
        self._control: Connection | None = None
        self._listener: Callable[[Any], object] | None = None
        self._nodes = self._calls = 0
        # Whether the backend is known to be able to run anything at all.
        self.has_worked = False
        self._slow_timeouts, self._logged = _SLOW_TIMEOUTS, 0
        self.info = self._start()

    def _start(self) -> BackendInfo:
        ours, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as the child.
        self._stopwatch = tempfile.TemporaryFile()  # noqa: SIM115  Likewise.
        self._stopwatch.truncate(stopwatch.SIZE)
        with theirs:
            files = [theirs.fileno(), self._stopwatch.fileno()]
            self._process = ProcessGroup(
                [sys.executable, "-P", "-m", __name__, *map(str, files)],
                pass_fds=files,
                env={**self._environment, **os.environ},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )
        self._pipe = Connection(ours.detach())
        self._pipe.send((self._target, self._timeout, sys.path))
        with self._target.importable():  # To unpickle `Support.accepts`.
            answer: BackendInfo | Finding = self._receive(max(self._timeout, _START_TIMEOUT))
        if isinstance(answer, Finding):
            raise DeviceError(f"the backend {answer.kind} as it opened: {answer.message}")
        if answer.support and answer.support.forks:
            self._control = self._pipe
            self._fork()
        return answer

    def _fork(self) -> None:
        """Have the child serve from a new fork, on a pipe with nothing half read in it."""
        assert self._control
        (self._pipe, theirs), self._calls = Pipe(), 0
        with theirs:
            send_handle(self._control, theirs.fileno(), 0)

    def _wait(self, timeout: float) -> Finding | None:
        """Wait for the child to say something. Gives a finding if the backend hangs first."""
        asked = time.monotonic()
        while not self._pipe.poll(min(timeout, 1) / 4):
            self._waiting()
            since, work = stopwatch.read(self._stopwatch.fileno())
            taken = time.monotonic() - max(since, asked)
            if work == Work.JUDGING:
                if taken > _JUDGING_SECONDS:
                    raise OracleError(f"the reference gave no answer within {taken:.0f} s")
            elif taken > (limit := timeout * self._slow_timeouts**work):
                self._slow_timeouts = 1  # Shrinking the case will make it hang many more times.
                return Finding(Kind.HUNG, f"no answer within {limit:g} s")
        return None

    def _receive(self, timeout: float) -> Any:
        """The child's answer, or a Finding that says how it died."""
        assert self._process
        try:
            hang = self._wait(timeout)
        except BaseException:  # Such as Ctrl-C. The child may never stop by itself.
            self.kill()
            raise
        try:
            answer = hang or self._pipe.recv()
        except (EOFError, OSError):
            if self._control:
                with contextlib.suppress(EOFError, OSError):
                    finding = self._crash(self._control.recv())
                    self._fork()
                    return finding
            answer = self._crash(self._process.child.wait())
        if isinstance(answer, Finding | Error):
            self.kill()
        if isinstance(answer, Error):
            raise answer
        return answer

    def _crash(self, code: int) -> Finding:
        self._log.seek(0)
        said = _last_words(self._log.read().decode(errors="replace"))
        self._log.seek(0)
        self._log.truncate()
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return Finding(Kind.CRASHED, "\n  ".join([str(how), *said]))

    def _submit(
        self, function: Callable[..., object], *arguments: object, listener: Listener | None = None
    ) -> None:
        if self._process is None:
            self._start()
        elif self._control and self._calls == _CALLS_PER_FORK:
            self._pipe.close()
            self._control.recv()
            self._fork()
        self._calls, self._listener = self._calls + 1, listener
        self._logged = os.fstat(self._log.fileno()).st_size
        with contextlib.suppress(OSError):  # The child is dead, and `_receive` will say how.
            self._pipe.send((function, arguments, bool(listener)))

    def _result(self) -> Any:
        # A slow link is no hang, and only the backend can tell the two apart.
        timeout = math.inf if self.info.is_remote else self._timeout
        while isinstance(answer := self._receive(timeout), News) and self._listener:
            self._listener(answer.item)
        if isinstance(answer, Finding):
            raise FoundError(answer)
        return answer

    def call[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Give `function(*arguments, backend=...)`, or raise FoundError if the child dies in it.

        The function is pickled, so the child must be able to import it.
        """
        self._submit(function, *arguments)
        result: T = self._result()
        return result

    def start_judging(self, case: Case, listener: Listener | None = None) -> None:
        """Return at once, so that this process can work until it asks for the `verdict`."""
        self._nodes = len(case.graph.nodes)
        self._submit(judge, case, listener=listener)

    def verdict(self) -> Verdict:
        try:
            verdict: Verdict = self._result()
        except FoundError as error:
            verdict = Verdict(Tally(1, self._nodes), error.finding)
        if verdict.finding and verdict.finding.kind == Kind.DEVICE_LOST:
            self.kill()
        elif verdict.finding and verdict.finding.kind == Kind.RAISED:
            # A runtime may raise only a code, and print the reason.
            printed = os.pread(self._log.fileno(), 1 << 16, self._logged).decode(errors="replace")
            verdict.finding = replace(verdict.finding, remark="\n  ".join(_last_words(printed)))
        self.has_worked |= bool(verdict.tally.graphs and not verdict.finding)
        return verdict

    @contextlib.contextmanager
    def prefetching(self, cases: Sequence[Case]) -> Iterator[None]:
        """While this lasts, a remote backend makes the runs of all these cases in one batch."""
        self._submit(prefetch, cases)
        yield
        with contextlib.suppress(FoundError):  # The case that is to blame will do that again.
            self._result()

    def judge(self, case: Case, listener: Listener | None = None) -> Verdict:
        self.start_judging(case, listener)
        return self.verdict()

    @functools.cached_property
    def witness(self) -> "ChildProcess":
        """The backend's witness, in a child of its own, since it too can crash."""
        return ChildProcess(Target(str(self.info.witness)), self._timeout, self._waiting)

    def kill(self, grace: float = 0) -> None:
        if process := self._process:
            self._process = None
            self._pipe.close()
            if self._control:
                self._control.close()
                self._control = None
            process.kill(grace)
            self._log.close()
            self._stopwatch.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        # Left to finish, the child saves its pipeline cache.
        self.kill(grace=0 if kind else 10)
        if "witness" in vars(self):
            self.witness.kill()

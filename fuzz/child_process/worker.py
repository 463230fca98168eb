"""Judges cases in a child process, so that a segfault or a hang is one more finding."""

import contextlib
import faulthandler
import functools
import gc
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, ClassVar, Self

from texeltwin.backends.registry import Target, open_backend
from texeltwin.backends.support import Support, support_of
from texeltwin.formats.case import Case
from texeltwin.fuzz import stopwatch
from texeltwin.fuzz.child_process.process_group import ProcessGroup
from texeltwin.fuzz.judge import judge
from texeltwin.fuzz.stopwatch import Work
from texeltwin.fuzz.verdicts.finding import Finding, Kind
from texeltwin.fuzz.verdicts.tally import Tally
from texeltwin.fuzz.verdicts.verdict import Verdict
from texeltwin.reference.errors import DeviceError, Error, OracleError
from texeltwin.reference.protocol import Backend

# For one call into the backend.
TIMEOUT = 30.0
# A mobile driver can take half a minute over one pipeline, so slow work gets this many timeouts.
_SLOW_TIMEOUTS = 10
_JUDGING_SECONDS = 3600.0
WITNESS = Target("texeltwin.backends.torch_module:EagerBackend")
_START_TIMEOUT = 120.0
# A runtime may keep every pipeline that it has compiled, which takes gigabytes by then.
_CASES_PER_COPY = 20_000


def _last_words(log: str) -> list[str]:
    """The lines around the start of faulthandler's report, or else the last few."""
    before, fatal, after = log.partition("Fatal Python error")
    shown = 2 if fatal else 6
    return [*before.strip().splitlines()[-shown:], *filter(None, (fatal + after).splitlines()[:6])]


class Worker:
    """The child lives for many cases. After a crash, a hang or a lost device, a new one starts.

    The child runs the module that defines the class, which must call `serve`.
    """

    # Lavapipe's threads cost more than they give on small tensors.
    environment: ClassVar[Mapping[str, str]] = {
        "LP_NUM_THREADS": "0",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }

    description: str
    support: Support | None

    def __init__(
        self, target: Target, timeout: float = TIMEOUT, waiting: Callable[[], object] = lambda: None
    ) -> None:
        """`waiting` is called a few times a second while the child is busy, and may raise."""
        self._target, self._timeout, self._waiting = target, timeout, waiting
        self._process: ProcessGroup | None = None
        self._control: Connection | None = None
        self._nodes = self._asked = 0
        # Whether it is known to be able to run anything at all.
        self.has_worked = False
        self._patience = _SLOW_TIMEOUTS
        self.description, self.support = self._start()

    def _start(self) -> Any:
        ours, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as the child.
        self._stopwatch = tempfile.TemporaryFile()  # noqa: SIM115  Likewise.
        self._stopwatch.truncate(stopwatch.SIZE)
        with theirs:
            files = [theirs.fileno(), self._stopwatch.fileno()]
            self._process = ProcessGroup(
                [sys.executable, "-P", "-m", type(self).__module__, *map(str, files)],
                pass_fds=files,
                env={**self.environment, **os.environ},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )
        self._pipe = Connection(ours.detach())
        self._pipe.send((self._target, sys.path))
        answer = self._receive(max(self._timeout, _START_TIMEOUT))
        if isinstance(answer, Finding):
            raise DeviceError(f"the backend {answer.kind} as it opened: {answer.message}")
        if (support := answer[1]) and support.forks:
            self._control = self._pipe
            self._fork()
        return answer

    def _fork(self) -> None:
        """Have the child serve from a copy of itself, on a pipe with nothing half read in it."""
        assert self._control
        (self._pipe, theirs), self._asked = Pipe(), 0
        with theirs:
            send_handle(self._control, theirs.fileno(), 0)

    def _wait(self, timeout: float) -> Finding | None:
        """Until the child has something to say, or else one call into the backend has hung."""
        asked = time.monotonic()
        while not self._pipe.poll(min(timeout, 1) / 4):
            self._waiting()
            since, work = stopwatch.read(self._stopwatch.fileno())
            taken = time.monotonic() - max(since, asked)
            if work == Work.JUDGING:
                if taken > _JUDGING_SECONDS:
                    raise OracleError(f"the reference gave no answer within {taken:.0f} s")
            elif taken > (limit := timeout * (self._patience if work == Work.SLOW else 1)):
                self._patience = 1  # It does hang, and shrinking the case will make it hang again.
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

    def _ask(self, request: object) -> None:
        if self._process is None:
            self._start()
        elif self._control and self._asked == _CASES_PER_COPY:
            self._pipe.close()
            self._control.recv()
            self._fork()
        self._asked += 1
        try:
            self._pipe.send(request)
        except OSError:
            return  # The child is dead, and `_receive` will say how.

    def send(self, case: Case) -> None:
        self._nodes = len(case.graph.nodes)
        self._ask(case)

    def verdict(self) -> Verdict:
        """That of the case last sent."""
        answer = self._receive(self._timeout)
        verdict = answer if isinstance(answer, Verdict) else Verdict(Tally(1, self._nodes), answer)
        if verdict.finding and verdict.finding.kind == Kind.DEVICE_LOST:
            self.kill()
        self.has_worked |= bool(verdict.tally.graphs and not verdict.finding)
        return verdict

    def judge(self, case: Case) -> Verdict:
        self.send(case)
        return self.verdict()

    @functools.cached_property
    def witness(self) -> "Worker":
        """Eager PyTorch, in a child of its own, since it too can crash."""
        return Worker(WITNESS, self._timeout, self._waiting)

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


def _in_copies(control: Connection, answer_all: Callable[[Connection], None]) -> None:
    """Fork a copy to serve each pipe that is sent, and tell how it ended."""
    while True:
        pipe = Connection(recv_handle(control))
        if not (copy := os.fork()):
            answer_all(pipe)
            os._exit(0)  # The exit handlers are the original's.
        pipe.close()
        control.send(os.waitstatus_to_exitcode(os.waitpid(copy, 0)[1]))


@contextlib.contextmanager
def _reporting(pipe: Connection) -> Iterator[None]:
    """Ends at an error, which goes to the parent, or when the parent has gone."""
    try:
        yield
    except Error as error:
        pipe.send(error)
    except (EOFError, BrokenPipeError, ConnectionResetError):
        return


def serve(answer: Callable[[Any, Backend, Connection], object]) -> None:
    """The child's whole life. `answer` may send news down the pipe before it returns."""

    def answer_all(pipe: Connection) -> None:
        with _reporting(pipe):
            while True:
                request = pipe.recv()
                with stopwatch.timed(Work.JUDGING):
                    result = answer(request, backend, pipe)
                pipe.send(result)

    pipe = Connection(int(sys.argv[1]))
    stopwatch.share(int(sys.argv[2]))
    faulthandler.enable()
    with _reporting(pipe):
        target, paths = pipe.recv()
        sys.path += [x for x in paths if x not in sys.path]  # A user's backend may be on one.
        backend = open_backend(target)
        pipe.send((backend.description, support := support_of(backend)))
        if support and support.forks:
            _in_copies(pipe, answer_all)
        else:
            answer_all(pipe)


if __name__ == "__main__":
    gc.set_threshold(50_000)  # Cases make few cycles, and the search for them is costly.
    serve(lambda case, backend, _: judge(case, backend))

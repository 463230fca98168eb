"""Judges cases in a child process, so that a segfault or a hang is one more finding."""

import faulthandler
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, ClassVar, Self

from texeltwin.backends.registry import Target, open_backend
from texeltwin.backends.support import Support, support_of
from texeltwin.formats.case import Case
from texeltwin.fuzz.findings import Finding, Tally, Verdict
from texeltwin.fuzz.judge import judge
from texeltwin.reference.errors import DeviceError, Error
from texeltwin.reference.protocol import Backend

# For one case. With cold caches, compiling its pipelines takes a few seconds of this.
TIMEOUT = 30.0
_START_TIMEOUT = 120.0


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

    def __init__(self, target: Target, timeout: float = TIMEOUT) -> None:
        self._target, self._timeout = target, timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._nodes = 0
        self.description, self.support = self._start()

    def _start(self) -> Any:
        ours, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as the child.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", type(self).__module__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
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
        return answer

    def _receive(self, timeout: float) -> Any:
        """The child's answer, or a Finding that says how it died."""
        assert self._process
        try:
            answer = self._pipe.recv() if self._pipe.poll(timeout) else None
        except (EOFError, OSError):
            code = self._process.wait()
            self._log.seek(0)
            said = _last_words(self._log.read().decode(errors="replace"))
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            answer = Finding("crashed", "\n  ".join([str(how), *said]))
        if answer is None:
            answer = Finding("hung", f"no answer within {timeout:g} s")
        if isinstance(answer, Finding | Error):
            self.kill()
        if isinstance(answer, Error):
            raise answer
        return answer

    def _ask(self, request: object) -> None:
        if self._process is None:
            self._start()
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
        if verdict.finding and verdict.finding.kind == "device lost":
            self.kill()
        return verdict

    def judge(self, case: Case) -> Verdict:
        self.send(case)
        return self.verdict()

    def kill(self, grace: float = 0) -> None:
        if process := self._process:
            self._process = None
            self._pipe.close()
            try:
                process.wait(grace)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        # Left to finish, the child saves its pipeline cache.
        self.kill(grace=0 if kind else 10)


def serve(answer: Callable[[Any, Backend, Connection], object]) -> None:
    """The child's whole life. `answer` may send news down the pipe before it returns."""
    pipe = Connection(int(sys.argv[1]))
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C does.
    try:
        target, paths = pipe.recv()
        sys.path += [x for x in paths if x not in sys.path]  # A user's backend may be on one.
        backend = open_backend(target)
        pipe.send((backend.description, support_of(backend)))
        while True:
            pipe.send(answer(pipe.recv(), backend, pipe))
    except Error as error:
        pipe.send(error)
    except (EOFError, BrokenPipeError, ConnectionResetError):
        return


if __name__ == "__main__":
    serve(lambda case, backend, _: judge(case, backend))

"""A worker for one large case: it reports each node as it goes, and may use every core."""

import faulthandler
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from texeltwin.backends.registry import open_backend
from texeltwin.formats.case import Case
from texeltwin.fuzz.check_report import Row
from texeltwin.fuzz.findings import Finding, Verdict
from texeltwin.fuzz.judge import judge
from texeltwin.fuzz.worker import Worker
from texeltwin.reference.dtypes import Array
from texeltwin.reference.errors import DeviceError, Error
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.graph import Node
from texeltwin.reference.layout import PACKED_DIMS
from texeltwin.reference.op import distance
from texeltwin.reference.protocol import Backend, Observation


class CheckWorker(Worker):
    """Its timeout is for each node, and not for the whole case."""

    _on_row: Callable[[Row], object] | None = None

    def _start(self) -> Any:
        ours, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as the child.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )
        self._pipe = Connection(ours.detach())
        self._pipe.send(self._target)
        description = self._receive(max(self._timeout, 120))
        if isinstance(description, Finding):
            raise DeviceError(f"the backend {description.kind} as it opened: {description.message}")
        return description

    def _receive(self, timeout: float) -> Any:
        while isinstance(answer := super()._receive(timeout), Row):
            if self._on_row:
                self._on_row(answer)
        return answer

    def watch(self, case: Case, on_row: Callable[[Row], object]) -> Verdict:
        self._on_row = on_row
        try:
            return self.judge(case)
        finally:
            self._on_row = None


def _judge(case: Case, backend: Backend, pipe: Connection) -> Verdict:
    nodes = {node.output: node for node in case.graph.nodes}

    def report(node: Node, seen: Observation, got: Array, expected: Estimate) -> None:
        if got.shape != expected.value.shape:
            return
        with np.errstate(all="ignore"):
            errors = np.where(expected.error == np.inf, 0.0, distance(got, expected.value))
            # 0 / 0 is an exact answer where nothing else would do.
            share = np.fmax.reduce(errors / expected.error, None, initial=0.0)
        covered, layout = [nodes[name] for name in seen.covers], seen.layout
        packed = PACKED_DIMS[layout.packed_dim : layout.packed_dim + 1]
        row = Row(
            value=node.output,
            ops=tuple(x.op for x in covered),
            origin=covered[0].origin,
            shape=got.shape,
            dtype=case.graph.bounds[node.output].dtype,
            ok=bool(share < 1 or expected.accepts(got).all()),
            layout=" ".join([layout.storage, *packed]),
            shaders=seen.shaders,
            error=float(errors.max(initial=0)),
            share=float(share),
        )
        pipe.send(row)

    return judge(case, backend, report)


def _serve(pipe: Connection) -> None:
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C does.
    try:
        backend = open_backend(pipe.recv())
        pipe.send(backend.description)
        while True:
            pipe.send(_judge(pipe.recv(), backend, pipe))
    except Error as error:
        pipe.send(error)
    except (EOFError, BrokenPipeError, ConnectionResetError):
        return


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))

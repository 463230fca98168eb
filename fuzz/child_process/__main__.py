"""The child's side: opens the backend, and calls each function that the parent sends."""

import contextlib
import faulthandler
import gc
import os
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from texeltwin.backends.registry import open_backend
from texeltwin.backends.support import BackendInfo
from texeltwin.fuzz import stopwatch
from texeltwin.fuzz.child_process import News
from texeltwin.reference.errors import Error
from texeltwin.reference.protocol import Backend


@contextlib.contextmanager
def _reporting(pipe: Connection) -> Iterator[None]:
    """Ends at an error, which goes to the parent, or when the parent has gone."""
    try:
        yield
    except Error as error:
        pipe.send(error)
    except (EOFError, BrokenPipeError, ConnectionResetError):
        return


def _serve(pipe: Connection, backend: Backend) -> None:
    with _reporting(pipe):
        while True:
            function, arguments, has_listener = pipe.recv()
            options = {"listener": lambda x: pipe.send(News(x))} if has_listener else {}
            with stopwatch.timed(stopwatch.Work.JUDGING):
                result = function(*arguments, backend=backend, **options)
            pipe.send(result)


def _serve_from_forks(control: Connection, backend: Backend) -> None:
    """Fork a process to serve each pipe that the parent sends, and tell it how that one ended."""
    while True:
        pipe = Connection(recv_handle(control))
        if not (fork := os.fork()):
            _serve(pipe, backend)
            os._exit(0)  # The exit handlers are the original's.
        pipe.close()
        control.send(os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))


def main() -> None:
    gc.set_threshold(50_000)  # Cases make few cycles, and the search for them is costly.
    pipe = Connection(int(sys.argv[1]))
    stopwatch.share(int(sys.argv[2]))
    faulthandler.enable()
    with _reporting(pipe):
        target, timeout, paths = pipe.recv()
        sys.path += [x for x in paths if x not in sys.path]  # A user's backend may be on one.
        with target.importable():  # It may import more of its own modules as it runs.
            backend = open_backend(target)
            if set_timeout := getattr(backend, "set_timeout", None):
                set_timeout(timeout)
            pipe.send(info := BackendInfo.of(backend))
            (_serve_from_forks if info.support and info.support.forks else _serve)(pipe, backend)


main()

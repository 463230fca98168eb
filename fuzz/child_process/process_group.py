"""A child process that cannot outlive this one, and nor can any process that it starts."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Any

# Its input ends when this process does, even by SIGKILL, and it then kills its own process group.
# A thread in the child could not do this job, since native code may hang while it holds the GIL.
_WATCHDOG = ("/bin/sh", "-c", "read _; kill -s KILL 0")


class ProcessGroup:
    """Being a group of its own, it does not get the terminal's Ctrl-C: the parent decides."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self.child = subprocess.Popen(command, process_group=0, **options)
        self._watchdog = subprocess.Popen(
            _WATCHDOG,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=self.child.pid,
        )

    def kill(self, grace: float = 0) -> None:
        """The child first has `grace` seconds to end by itself."""
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.child.wait(grace)
        finally:
            # macOS refuses to signal a group in which all have died.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.child.pid, signal.SIGKILL)
            self.child.wait()
            self._watchdog.communicate()

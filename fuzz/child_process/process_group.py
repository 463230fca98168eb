"""A child process that cannot outlive this one, and nor can any process that it starts."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Any

# The watchdog's input ends when this process does, even by SIGKILL, and it then kills the group.
# A thread in the child could not do this job, since native code may hang while it holds the GIL.
_WATCHDOG = ("/bin/sh", "-c", "read _; kill -s KILL 0")


class ProcessGroup:
    """A child in a process group of its own, so that Ctrl-C reaches only the parent."""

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
        """Kill the whole group, once the child has had `grace` seconds to end by itself."""
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.child.wait(grace)
        finally:
            # macOS refuses to signal a group in which all have died.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.child.pid, signal.SIGKILL)
            self.child.wait()
            self._watchdog.communicate()

"""Lets a child process's parent see how long the backend has been in its present call.

Only the backend can hang. The reference's time is not held against it, and compiling gets longer.
"""

import contextlib
import mmap
import os
import struct
import time
from collections.abc import Iterator
from enum import IntEnum

_RECORD = struct.Struct("dq")
SIZE = _RECORD.size


class Work(IntEnum):
    """Up to VAST, each kind of work may take ten times as long as the one before."""

    # In the backend, or waiting for a request.
    RUNNING = 0
    # A build, a huge run, or a first run at new shapes, when many drivers compile.
    SLOW = 1
    # A run on so many elements that a driver for CPUs can take ten minutes.
    VAST = 2
    JUDGING = 3


# A child process replaces this with memory that its parent shares.
_memory: bytearray | mmap.mmap = bytearray(SIZE)


def share(file: int) -> None:
    global _memory
    _memory = mmap.mmap(file, SIZE)


def read(file: int) -> tuple[float, Work]:
    """When the present work began, on the monotonic clock, and what it is."""
    since, work = _RECORD.unpack(os.pread(file, SIZE, 0))
    return since, Work(work)


@contextlib.contextmanager
def timed(work: Work) -> Iterator[None]:
    _, outer = _RECORD.unpack(_memory)
    _memory[:] = _RECORD.pack(time.monotonic(), work)
    try:
        yield
    finally:
        _memory[:] = _RECORD.pack(time.monotonic(), outer)

"""Gives each of lavapipe's compute threads a CPU of its own.

They sleep between dispatches, and Linux in a virtual machine often wakes two of them on one CPU
and leaves another idle, for seconds on end.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def _threads() -> list[int]:
    """In the order of their creation. Only Linux lists them."""
    return sorted(int(x.name) for x in Path("/proc/self/task").glob("*"))


@contextmanager
def spreading_threads() -> Iterator[None]:
    """Create the device inside this."""
    before = set(_threads())
    yield
    if not (new := [x for x in _threads() if x not in before]):
        return
    cpus = sorted(os.sched_getaffinity(0))
    # It starts one thread for the queue, a pool to rasterize, a pool to compute, and one for its
    # disk cache if that is on. Smaller pools stay free, or all processes would crowd the same CPUs.
    if len(new) - 2 * len(cpus) in (1, 2):
        for thread, cpu in zip(new[1 + len(cpus) :], cpus):
            os.sched_setaffinity(thread, {cpu})

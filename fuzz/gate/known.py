"""Failures that a project knows of, and has decided to live with for now."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Known:
    # A saved case that shows it. Replaying that is how the gate learns that it has been fixed.
    case: str
    reason: str
    # As `Finding.cause`. Without it, the case may fail in any way, but excuses no other case.
    cause: str | None = None
    backend: str | None = None
    # Part of a device's name.
    device: str | None = None
    # The case may also pass.
    intermittent: bool = False


def known_on(entries: Iterable[Known], backend: str, device: str) -> list[Known]:
    return [
        x
        for x in entries
        if x.backend in (None, backend) and (x.device or "").casefold() in device.casefold()
    ]

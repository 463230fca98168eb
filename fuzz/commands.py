"""Faults that show in the recorded commands, even where a forgiving driver gives right answers."""

import itertools
from collections.abc import Mapping, Sequence

from texeltwin.fuzz.findings import Finding
from texeltwin.reference.protocol import Command


def _conflict(a: Command, b: Command) -> bool:
    """Whether one writes what the other touches."""
    pairs = [
        *itertools.product(a.writes, b.reads + b.writes),
        *itertools.product(a.reads, b.writes),
    ]
    return any(x[0] == y[0] and max(x[1], y[1]) < min(x[2], y[2]) for x, y in pairs)


def faulty_commands(
    commands: Sequence[Command | None], limits: Mapping[str, int]
) -> Finding | None:
    since_barrier: list[Command] = []
    for command in commands:
        if command is None:
            since_barrier = []
            continue
        if command.workgroups > limits.get("workgroups", command.workgroups):
            return Finding(
                "over limit", f"{command.shader} has {command.workgroups} workgroups in a row"
            )
        for earlier in since_barrier:
            if _conflict(earlier, command):
                message = (
                    f"{earlier.shader} and {command.shader} meet in memory with no barrier between"
                )
                return Finding("missing barrier", message)
        since_barrier.append(command)
    return None

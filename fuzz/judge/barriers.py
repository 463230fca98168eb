"""Faults that show in the recorded commands, even where a forgiving driver gives right answers."""

import itertools
from collections.abc import Mapping, Sequence

from texeltwin.fuzz.judge.overlap import overlaps
from texeltwin.fuzz.verdicts.finding import Finding, Kind
from texeltwin.reference.protocol import Command


def _conflict(commands: Sequence[Command]) -> list[Command]:
    """Two of these commands, in order, of which one writes what the other touches."""
    writes, reads = (
        [((memory, a), (memory, b), i) for i, own in enumerate(ranges) for memory, a, b in own]
        for ranges in ([x.writes for x in commands], [x.reads for x in commands])
    )
    pair = next((x for x in overlaps(writes, writes + reads) if x[0] != x[1]), ())
    return [commands[i] for i in sorted(pair)]


def faulty_commands(
    commands: Sequence[Command | None], limits: Mapping[str, int]
) -> Finding | None:
    for _, group in itertools.groupby(commands, bool):
        between_barriers = list(filter(None, group))
        for x in between_barriers:
            if x.workgroups > limits.get("workgroups", x.workgroups):
                return Finding(
                    Kind.OVER_LIMIT, f"{x.shader} has {x.workgroups} workgroups in a row"
                )
        if len(between_barriers) > 1 and (pair := _conflict(between_barriers)):
            shaders = " and ".join(x.shader for x in pair)
            return Finding(
                Kind.MISSING_BARRIER, f"{shaders} meet in memory with no barrier between"
            )
    return None

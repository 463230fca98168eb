"""Where each block goes in an allocation, so that blocks with separate lifetimes share bytes."""

import bisect
from collections.abc import Sequence

from texeltwin.reference.layout import round_up

# The first and last step at which a resource is used.
Lifetime = tuple[int, int]
# No block fits in a narrower gap, since none has a finer alignment.
_LEAST_GAP = 256


def arrange(needs: Sequence[tuple[int, int]], lifetimes: Sequence[Lifetime] | None) -> list[int]:
    """Offsets for blocks of (size, alignment). Those whose lifetimes meet do not overlap."""
    offsets = [0] * len(needs)
    if lifetimes is None:
        end = 0
        for i, (size, alignment) in enumerate(needs):
            offsets[i] = round_up(end, alignment)
            end = offsets[i] + size
        return offsets
    # The largest go first, into the lowest gap, since small blocks fill the holes that they leave.
    busy: dict[int, list[tuple[int, int]]] = {}
    for i in sorted(range(len(needs)), key=lambda i: -needs[i][0]):
        (size, alignment), steps = needs[i], range(lifetimes[i][0], lifetimes[i][1] + 1)
        for start, end in sorted({block for step in steps for block in busy.get(step, ())}):
            if offsets[i] + size <= start:
                break
            offsets[i] = max(offsets[i], round_up(end, alignment))
        for step in steps:
            _occupy(busy.setdefault(step, []), offsets[i], offsets[i] + size)
    return offsets


def _occupy(blocks: list[tuple[int, int]], start: int, end: int) -> None:
    """Join a block to the one that it follows, to keep a wide graph's lists short."""
    place = bisect.bisect(blocks, (start, end))
    if place and start - blocks[place - 1][1] < _LEAST_GAP:
        blocks[place - 1] = (blocks[place - 1][0], end)
    else:
        blocks.insert(place, (start, end))

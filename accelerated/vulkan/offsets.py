"""Where each block goes in an allocation, so that blocks with separate lifetimes share bytes."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence

from texeltwin.reference.layout import round_up

# When a resource is first and last used, counted in nodes of the graph.
Lifetime = tuple[int, int]
# Ranges of bytes as their edges, in rising order: a start, its end, the next start and so on.
_Ranges = list[int]
# Every alignment is a multiple of this, so the bytes up to the next one are of no use to others.
_GRAIN = 256
# Gaps are sought among only this many of the highest ranges in a list, to cap the cost of a block.
_SEARCHED = 32


def _join(ranges: _Ranges, start: int, end: int) -> None:
    """Add a range, merged with those that it touches. An odd place is inside a range."""
    low, high = bisect_left(ranges, start), bisect_right(ranges, end)
    ranges[low:high] = (start, end)[low % 2 : 2 - high % 2]


class _Timeline:
    """The bytes in use over time, as a segment tree whose leaves are the times.

    Two lifetimes meet if either holds the other's first time. So a block is filed both ways, and
    however long it lives, it is in only a logarithmic number of lists.
    """

    def __init__(self, times: int) -> None:
        self._leaves = 1 << times.bit_length()
        # By tree node: the blocks that live through all its times, and those that begin in one.
        self._spanning: defaultdict[int, _Ranges] = defaultdict(list)
        self._beginning: defaultdict[int, _Ranges] = defaultdict(list)

    def _above(self, time: int) -> list[int]:
        """The nodes that hold a time."""
        return [(self._leaves + time) >> level for level in range(self._leaves.bit_length())]

    def _tiling(self, first: int, last: int) -> Iterator[int]:
        """The fewest nodes that together hold just these times."""
        low, high = self._leaves + first, self._leaves + last + 1
        while low < high:
            if low % 2:
                yield low
            if high % 2:
                yield high - 1
            low, high = (low + 1) // 2, high // 2

    def place(self, size: int, alignment: int, life: Lifetime) -> int:
        above, tiling = self._above(life[0]), list(self._tiling(*life))
        met = [*map(self._spanning.get, above), *map(self._beginning.get, tiling)]
        offset = _lowest_gap(list(filter(None, met)), size, alignment)
        end = round_up(offset + max(size, 1), _GRAIN)
        for lists, nodes in ((self._spanning, tiling), (self._beginning, above)):
            for node in nodes:
                _join(lists[node], offset, end)
        return offset


def _lowest_gap(lists: Sequence[_Ranges], size: int, alignment: int) -> int:
    edges = 2 * _SEARCHED
    floor = max((x[-edges - 1] for x in lists if len(x) > edges), default=0)
    offset = round_up(floor, alignment)
    for start, end in sorted(pair for x in lists for pair in zip(x[-edges::2], x[-edges:][1::2])):
        if offset + size <= start:
            break
        if end > offset:
            offset = round_up(end, alignment)
    return offset


def arrange(needs: Sequence[tuple[int, int]], lifetimes: Sequence[Lifetime] | None) -> list[int]:
    """Offsets for blocks of (size, alignment). Those whose lifetimes meet do not overlap."""
    offsets = [0] * len(needs)
    if lifetimes is None:
        end = 0
        for i, (size, alignment) in enumerate(needs):
            offsets[i] = round_up(end, alignment)
            end = offsets[i] + size
        return offsets
    used = [i for i, (first, last) in enumerate(lifetimes) if first <= last]
    timeline = _Timeline(max((lifetimes[i][1] for i in used), default=0))
    # The largest go first, into the lowest gap, since small blocks fill the holes that they leave.
    for i in sorted(used, key=lambda i: -needs[i][0]):
        offsets[i] = timeline.place(*needs[i], lifetimes[i])
    return offsets

"""Finds overlapping memory ranges by a sweep: a wide graph has too many to try every pair."""

from collections.abc import Iterable, Iterator
from typing import Any

# A start, an end and a label. The ends may be of any type that can be ordered.
type Range[T] = tuple[Any, Any, T]


def overlaps[T](first: Iterable[Range[T]], second: Iterable[Range[T]]) -> Iterator[tuple[T, T]]:
    """The labels of each range of `first` and each range of `second` that it overlaps."""
    ranges = [(*x, side) for side, own in enumerate((first, second)) for x in own if x[0] < x[1]]
    unended: list[list[tuple[Any, T]]] = [[], []]
    for start, end, label, side in sorted(ranges, key=lambda x: x[0]):
        others = unended[1 - side] = [x for x in unended[1 - side] if x[0] > start]
        for _, other in others:
            yield (other, label) if side else (label, other)
        unended[side].append((end, label))

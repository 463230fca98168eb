"""A tally, arranged by op for a reader."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from texeltwin.fuzz.generate.plan import combinations
from texeltwin.fuzz.verdicts.findings import Tally


class OpRow(NamedTuple):
    op: str
    times: int
    # Of its bound. None if no result of its own was accepted.
    share: float | None
    # Whether each was reached, by dtype, storage and packed dim.
    reached: dict[tuple[str, str, int], bool]


def op_rows(tally: Tally, ops: Iterable[str]) -> list[OpRow]:
    """Those that came nearest to their bounds are first."""
    with_layout: Counter[str] = Counter()
    for name, count in of_kind(tally, "op").items():
        op, _, layout = name.partition(" ")
        with_layout[op] += count * bool(layout)
    rows = [
        OpRow(
            op,
            # A fused node is counted both with a layout and without, and a black box's without.
            max(with_layout[op], tally.coverage[f"op {op}"]),
            tally.bound_used.get(op),
            {x[1:]: f"op {' '.join(map(str, x))}" in tally.coverage for x in combinations([op])},
        )
        for op in ops
    ]
    return sorted(rows, key=lambda row: (-(row.share or 0), row.op))


def of_kind(tally: Tally, kind: str) -> dict[str, int]:
    """The counts of one kind, such as "shader", without that word."""
    return {
        name.removeprefix(f"{kind} "): count
        for name, count in sorted(tally.coverage.items())
        if name.startswith(f"{kind} ")
    }

"""A tally, arranged by op for a reader."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from texeltwin.fuzz.generate.plan import combinations
from texeltwin.fuzz.verdicts.tally import Tally


class OpRow(NamedTuple):
    op: str
    times: int
    # The largest share of its bound that an error took. None if it was only ever fused.
    share: float | None
    # Whether each combination of dtype, storage and packed dim was reached.
    reached: dict[tuple[str, str, int], bool]


def op_rows(tally: Tally, ops: Iterable[str]) -> list[OpRow]:
    """A row for each op. Those that came nearest to their bounds are first."""
    coverage, with_layout = tally.coverage, Counter[str]()
    for (op, *_), count in coverage.combinations.items():
        with_layout[op] += count
    rows = [
        OpRow(
            op,
            # A fused node is counted both with a layout and without, and a black box's without.
            max(with_layout[op], coverage.ops[op]),
            tally.bound_used.get(op),
            {x[1:]: x in coverage.combinations for x in combinations([op])},
        )
        for op in ops
    ]
    return sorted(rows, key=lambda row: (-(row.share or 0), row.op))

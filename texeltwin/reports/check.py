"""The tables that `check` prints."""

from collections.abc import Sequence, Sized

from texeltwin.fuzz.checks.model.report import Report
from texeltwin.reports.terminal import print_table

Rows = Sequence[Sequence[object]]
_NODES = ("", "node", "op", "result", "layout", "max error", "of bound", "weak", "unjudged")
_DRIFT = ("", "node", "op", "largest", "rms error", "not finite")


def _print_worst(title: str, header: Sequence[str], rows: Rows, of: Sized) -> None:
    part = f": the worst {len(rows)} of {len(of)} (--all-rows shows every one)"
    print(f"\n{title}{part if len(rows) < len(of) else ''}")
    print_table(header, rows)


def print_tables(report: Report, count: int) -> None:
    """The `count` worst nodes and, for fp16, the `count` values that drift most."""
    nodes = [
        (
            row.mark,
            row.origin or row.value,
            "+".join(row.ops),
            f"{row.dtype}{list(row.shape)}",
            row.layout,
            "" if row.error is None else f"{row.error:.2g}",
            "" if row.share is None else f"{row.share:.3g}",
            *(f"{x:.1%}" if x else "" for x in (row.weak, row.unjudged)),
        )
        for row in report.worst_rows(count)
    ]
    if nodes:
        _print_worst("Nodes against the reference", _NODES, nodes, report.rows)
    drift = [
        (x.mark, x.origin or x.value, x.op, f"{x.peak:.4g}", f"{x.error:.3%}", x.overflows or "")
        for x in report.worst_drift(count)
    ]
    if drift:
        _print_worst("fp16 against fp32", _DRIFT, drift, report.drift)

from typing import Any

from texeltwin.cli.common import JsonOption
from texeltwin.reports.output import write_json


def core_ops() -> list[dict[str, Any]]:
    """What each op of the graph supports, from the registries."""
    from texeltwin.fuzz.generate.plan import combinations
    from texeltwin.reference.ops import OPS

    rows = []
    for name, op in OPS.items():
        storages = list(dict.fromkeys(focus.storage for focus in combinations([name])))
        family = op.shape.__module__.rpartition(".")[2]
        rows.append(
            {
                "op": name,
                "family": family,
                "dtypes": op.dtypes,
                "storages": storages,
                "resize": True,
            }
        )
    return sorted(rows, key=lambda row: (row["family"], row["op"]))


def markdown() -> str:
    """The table of docs/ops.md."""
    lines = ["| Op | Family | Dtypes | Storage of the result | Resize |", "|---|---|---|---|---|"]
    for row in core_ops():
        cells = [
            f"`{row['op']}`",
            row["family"],
            ", ".join(row["dtypes"]),
            ", ".join(row["storages"]),
            "yes",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def ops(json: JsonOption = None) -> None:
    """List the ops, with their dtypes, storages and resize support."""
    from texeltwin.formats.aten import RULES

    print(markdown())
    print(f"\nThese operators are rewritten to those ops on import:\n{', '.join(sorted(RULES))}")
    write_json(json, {"ops": core_ops(), "imported": sorted(RULES)})

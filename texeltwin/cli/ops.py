from typing import Any

from texeltwin.cli import args
from texeltwin.reports.output import write_json


def core_ops() -> list[dict[str, Any]]:
    """What each op of the graph supports, from the registries."""
    from texeltwin.fuzz.generate.plan import combinations
    from texeltwin.reference.ops import OPS

    rows = [
        {
            "op": name,
            "family": op.shape.__module__.rpartition(".")[2],
            "dtypes": op.dtypes,
            "storages": list(dict.fromkeys(x.storage for x in combinations([name]))),
            "resize": True,
        }
        for name, op in OPS.items()
    ]
    return sorted(rows, key=lambda row: (row["family"], row["op"]))


def markdown() -> str:
    """The table of docs/ops.md."""
    lines = ["| Op | Family | Dtypes | Storage of the result | Resize |", "|---|---|---|---|---|"]
    for row in core_ops():
        dtypes, storages = ", ".join(row["dtypes"]), ", ".join(row["storages"])
        lines.append(f"| `{row['op']}` | {row['family']} | {dtypes} | {storages} | yes |")
    return "\n".join(lines)


def ops(json: args.Json = None) -> None:
    """List the ops, with their dtypes, storages and resize support."""
    from texeltwin.formats.aten import RULES

    print(markdown())
    print(f"\nThese operators are rewritten to those ops on import:\n{', '.join(sorted(RULES))}")
    write_json(json, {"ops": core_ops(), "imported": sorted(RULES)})

import inspect
from typing import TYPE_CHECKING, Any

from texeltwin.cli import args
from texeltwin.reports.output import write_json

if TYPE_CHECKING:
    from texeltwin.reference.op import Op


def _form(op: "Op") -> dict[str, list[str]]:
    """An op's operands and attributes, from the signature of its `value` or else its `shape`."""
    from texeltwin.reference.ops.elementwise import ARITIES

    rules = [inspect.signature(x).parameters for x in (op.value, op.shape) if inspect.isfunction(x)]
    found = next(x.values() for x in rules if all(p.kind != p.VAR_KEYWORD for p in x.values()))
    operands = [
        p.name + ("..." if p.kind == p.VAR_POSITIONAL else "?" if "None" in str(p) else "")
        for p in found
        if p.kind != p.KEYWORD_ONLY
    ]
    if op.name in ARITIES and not inspect.isfunction(op.value):
        operands = ["x"] if ARITIES[op.name] == 1 else ["a", "b"]
    return {"operands": operands, "attributes": [p.name for p in found if p.kind == p.KEYWORD_ONLY]}


def core_ops() -> list[dict[str, Any]]:
    """What each op of the graph takes and supports, from the registries."""
    from texeltwin.fuzz.generate.plan import combinations
    from texeltwin.reference.ops import OPS

    rows = []
    for name, op in OPS.items():
        storages = list(dict.fromkeys(focus.storage for focus in combinations([name])))
        family = op.shape.__module__.rpartition(".")[2]
        support = {"dtypes": op.dtypes, "storages": storages, "resize": True}
        rows.append({"op": name, "family": family, **_form(op), **support})
    return sorted(rows, key=lambda row: (row["family"], row["op"]))


def markdown() -> str:
    """The table of docs/ops.md."""
    lines = ["| Op | Operands | Attributes | Dtypes |", "|---|---|---|---|"]
    for row in core_ops():
        cells = (", ".join(row[key]) for key in ("operands", "attributes", "dtypes"))
        lines.append(f"| `{row['op']}` | {' | '.join(cells)} |")
    return "\n".join(lines)


def ops(json: args.Json = None) -> None:
    """List the ops, with their operands, attributes and dtypes."""
    from texeltwin.formats.aten import RULES

    print(markdown())
    print(f"\nThese operators are rewritten to those ops on import:\n{', '.join(sorted(RULES))}")
    write_json(json, {"ops": core_ops(), "imported": sorted(RULES)})

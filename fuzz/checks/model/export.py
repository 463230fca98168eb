"""Checks an export: whether a file's graph computes what the model that it came from does.

Both sides are run by the reference, so a difference is never the runtime's fault.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from texeltwin.fuzz.judge.comparison import require_within
from texeltwin.fuzz.judge.spread import MARGIN, spreads
from texeltwin.fuzz.verdicts.finding import OUTPUT, Finding, FoundError, Kind
from texeltwin.fuzz.verdicts.sharpness import error_size, scale_of, slight_error
from texeltwin.reference.dtypes import Array, dtype_of, widen
from texeltwin.reference.errors import require
from texeltwin.reference.estimate import FORMATS, Estimate, finite_size
from texeltwin.reference.graph import Graph, Node
from texeltwin.reference.interpreter import traced_runs
from texeltwin.reference.protocol import Arguments

# The outputs of each of the first runs, or the graph that was exported.
Expected = Sequence[Sequence[Array]] | Graph
_QUANTILES = np.linspace(0, 1, 33)


class _Summary(NamedTuple):
    """What a value keeps through a change of layout."""

    size: int
    quantiles: Array

    def is_near(self, other: "_Summary", share: float) -> bool:
        scale = finite_size(self.quantiles).max()
        return np.allclose(self.quantiles, other.quantiles, 0, share * scale, equal_nan=True)


def _summaries(graph: Graph, steps: Sequence[Arguments]) -> dict[str, _Summary]:
    """Those of the nodes' results in the last of these runs."""
    found = {}
    for _, values, nodes in traced_runs(graph, steps):
        for name in (node.output for node in nodes):
            if size := values[name].size:
                picked = np.sort(values[name], None)[(_QUANTILES * (size - 1)).astype(int)]
                found[name] = _Summary(size, picked.astype(np.float64))
    return found


def _first_apart(
    graph: Graph, output: int, own: dict[str, _Summary], theirs: dict[str, _Summary], share: float
) -> Node | None:
    """The first node from which this output takes only values that the other graph never has."""
    by_size: dict[int, list[_Summary]] = {}
    for summary in theirs.values():
        by_size.setdefault(summary.size, []).append(summary)

    def is_shared(x: _Summary) -> bool:
        return any(x.is_near(other, share) for other in by_size.get(x.size, ()))

    last, apart = graph.outputs[output], list[Node]()
    needed = {last}
    for node in reversed(graph.tensor_nodes):
        name = node.output
        if name in needed and name in own and (name == last or not is_shared(own[name])):
            apart.append(node)
            needed.update(node.needs)
    computing = [x for x in apart if not x.definition.moves] or apart
    return computing[-1] if computing else None


def _with_parting(
    finding: Finding, graph: Graph, source: Graph, output: int, steps: Sequence[Arguments]
) -> Finding:
    ours, theirs = _summaries(graph, steps), _summaries(source, steps)
    # Rounding must not part them, and an error as small as the output's must.
    share = min(slight_error(graph), (finding.error or 1) / 8)
    here = _first_apart(graph, output, ours, theirs, share)
    there = _first_apart(source, output, theirs, ours, share)
    if not (here and there):
        return finding
    remark = (
        f"The graphs first part at {there.label} in the source, and at {here.label} in the file"
    )
    return replace(finding, op=here.op, value=here.output, origin=here.origin, remark=remark)


def _wanted(expected: Expected, steps: Sequence[Arguments]) -> Iterator[list[Estimate]]:
    """Each run's expected outputs, with the error that they may have themselves."""
    if isinstance(expected, Graph):
        yield from ([x.allowed() for x in run] for run in spreads(expected, steps))
        return
    for run in expected:
        ulps = (MARGIN * FORMATS.get(dtype_of(x), (0,))[0] for x in run)
        yield [Estimate(widen(x), ulp * finite_size(x)) for x, ulp in zip(run, ulps)]


def check_export(
    graph: Graph, expected: Expected, steps: Sequence[Arguments]
) -> tuple[Finding | None, list[str]]:
    """The first output that differs by more than rounding explains, and those left in doubt."""
    doubts = []
    runs = zip(_wanted(expected, steps), spreads(graph, steps, rounds_weights=True))
    for step, (wanted, made) in enumerate(runs):
        require(
            len(wanted) == len(made),
            f"{len(wanted)} outputs are expected, but the model has {len(made)}",
        )
        for i, (want, spread) in enumerate(zip(wanted, made)):
            shapes = f"output {i} has shape {spread.true.shape}, and not {want.value.shape}"
            require(isinstance(expected, Graph) or want.value.shape == spread.true.shape, shapes)
            if want.value.shape != spread.true.shape:
                return Finding(Kind.WRONG_EXPORT, shapes, OUTPUT, step=step), []
            limit = want._replace(error=want.error + spread.allowed().error)
            message = f"of output {i} differ from what is expected, even on an exact runtime"
            try:
                require_within(spread.true, limit, message, {"op": OUTPUT, "step": step})
            except FoundError as found:
                error = error_size(spread.true, limit, graph)
                finding = replace(found.finding, kind=Kind.WRONG_EXPORT, error=error)
                if isinstance(expected, Graph):
                    finding = _with_parting(finding, graph, expected, i, steps[: step + 1])
                return finding, []
            # Where rounding could tip a comparison or the like, there is no limit.
            near = slight_error(graph) * scale_of(want.value) * (spread.true.dtype.kind == "f")
            if (
                not want._replace(error=np.where(limit.error < np.inf, np.inf, near))
                .accepts(spread.true)
                .all()
            ):
                doubts.append(
                    f"output {i} differs from what is expected, which rounding may explain"
                )
    return None, list(dict.fromkeys(doubts))

"""The reference's run of a model, a node at a time, and what fp16 does to it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from texeltwin.fuzz.check_report import Drift
from texeltwin.fuzz.findings import Finding
from texeltwin.reference.dtypes import Array, widen
from texeltwin.reference.estimate import finite_size
from texeltwin.reference.graph import Graph, Metas, Node
from texeltwin.reference.interpreter import Values, evaluate
from texeltwin.reference.ops import OPS
from texeltwin.reference.protocol import Arguments
from texeltwin.reference.rewrite import in_precision


class Moment(NamedTuple):
    """Just after a node ran. `values` holds only what is alive, and changes with the next one."""

    step: int
    node: Node
    metas: Metas
    values: Values[Array]


def trace(graph: Graph, steps: Sequence[Arguments]) -> Iterator[Moment]:
    state = {x.name: x.start for x in graph.states}
    for step, arguments in enumerate(steps):
        metas = graph.infer(arguments)
        values: Values[Array] = Values(graph, arguments, np.asarray)
        values.update(state)
        for node, dying in zip(graph.nodes, graph.last_uses):
            if node.op in OPS:
                values[node.output] = evaluate(node, metas, values)
                yield Moment(step, node, metas, values)
            for name in dying:
                values.pop(name, None)
        state = {x.name: values[x.next] for x in graph.states}


def _compared(node: Node, half: Array, full: Array) -> Drift:
    half, full = widen(half), widen(full)
    finite, stays = np.isfinite(full), np.isfinite(half)
    both = finite & stays
    size, gap = np.linalg.norm(full[both]), np.linalg.norm(half[both] - full[both])
    peak, overflows = float(finite_size(full).max(initial=0)), int((finite & ~stays).sum())
    error = float(gap / size) if size else float(gap > 0)
    return Drift(node.output, node.op, node.origin, peak, error, overflows)


def drift(source: Graph, half: Graph, steps: Sequence[Arguments]) -> Iterator[Drift | Finding]:
    """Each value of `half` against `source` in fp32, and a finding for an output that overflows.

    Both run on the reference, side by side. It stores every node's result, as a runtime with no
    fusion does, so the answer does not depend on what our backend happens to fuse.
    """
    full = trace(in_precision(source, "fp32"), steps)
    names = {node.output for node in source.nodes}
    outputs = set(half.outputs)
    # For each value that overflowed, the earliest one that it may have taken that from.
    causes: dict[str, Drift] = {}
    for step, node, _, values in trace(half, steps):
        if node.output in names:
            wanted = next(x.values[node.output] for x in full if x.node.output == node.output)
        else:  # A cast that the precision put on an input or an output.
            wanted = values[str(node.inputs[0])]
        row = _compared(node, values[node.output], wanted)
        if node.output in names or node.output not in outputs:
            yield row
        earlier = next((causes[name] for name in node.needs if name in causes), None)
        causes.pop(node.output, None)
        if row.overflows or (earlier and node.output not in names):
            causes[node.output] = earlier or row
        if node.output in outputs and (cause := causes.get(node.output)):
            yield Finding(
                "overflow",
                f"output {half.outputs.index(node.output)} is finite in fp32 but not in fp16. It "
                f"begins here, with {cause.overflows} elements; the largest in fp32 is "
                f"{cause.peak:.4g}, and fp16 holds 65504",
                op=cause.op,
                value=cause.value,
                origin=cause.origin,
                step=step,
            )

"""Compares a backend's results with the reference's bounds, and counts what that is worth."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from texeltwin.fuzz.checks.model.report import Row
from texeltwin.fuzz.judge.row_statistics import agreed
from texeltwin.fuzz.verdicts.error_map import of_values
from texeltwin.fuzz.verdicts.findings import Finding, FoundError, Verdict
from texeltwin.fuzz.verdicts.sharpness import WEAK, Score, score, share_used
from texeltwin.reference.dtypes import Array, Shape, dtype_of
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.graph import Graph, Metas, Node
from texeltwin.reference.interpreter import sharing
from texeltwin.reference.layout import PACKED_DIMS, Layout
from texeltwin.reference.op import distance
from texeltwin.reference.protocol import Observation

# A sum of more terms than this has bounds too wide to show a narrowed operand.
LONG = 256
# Told of each node's result as it is judged.
Listener = Callable[[Row], object]


def place_of(layout: Layout, position: Shape) -> dict[str, Any]:
    """As fields of a Finding."""
    if layout.is_texture:
        return {"texel": position[:3], "lane": position[3]}
    return {"offset": position[0]}


def first_of(wrong: Array) -> Shape:
    return tuple(map(int, np.unravel_index(int(np.argmax(wrong)), wrong.shape)))


def require_within(
    got: Array,
    expected: Estimate,
    message: str,
    blame: Mapping[str, Any],
    layout: Layout | None = None,
) -> None:
    if got.shape != expected.value.shape:
        message = f"{got.shape}, not {expected.value.shape}"
        raise FoundError(Finding("wrong shape", message, **blame))
    accepted = expected.accepts(got)
    if not accepted.all():
        at = first_of(~accepted)
        raise FoundError(
            Finding(
                "wrong value",
                f"{(~accepted).sum()} of {accepted.size} elements {message}",
                **blame,
                **(place_of(layout, layout.position(at)) if layout else {}),
                index=at,
                got=got[at].item(),
                expected=expected.value[at].item(),
                bound=float(expected.error[at]),
            ),
            lambda: of_values(got, expected, layout),
        )


def require_form(
    outputs: Sequence[Array], graph: Graph, metas: Metas, blame: Callable[[str], Mapping[str, Any]]
) -> None:
    """The right number of outputs, each of the right dtype and shape."""
    if len(outputs) != len(graph.outputs):
        message = f"{len(outputs)} outputs, not {len(graph.outputs)}"
        raise FoundError(Finding("wrong shape", message))
    for name, got in zip(graph.outputs, outputs):
        shape, dtype = metas[name]
        if (got.shape, dtype_of(got)) != (shape, dtype):
            is_dtype = dtype_of(got) != dtype
            message = f"dtype {got.dtype}, not {dtype}" if is_dtype else f"{got.shape}, not {shape}"
            raise FoundError(Finding("wrong shape", message, **blame(name)))


def require_agreement(
    node: Node,
    metas: Metas,
    values: Mapping[str, Estimate],
    got: Array,
    expected: Estimate,
    blame: Mapping[str, Any],
    layout: Layout | None = None,
) -> None:
    if node.terms(metas) > LONG and (shared := sharing(node, metas, values, expected.value)):
        message = "disagree with the rest of their row, whatever its sum was taken to be"
        require_within(got, agreed(got, expected, shared), message, blame, layout)


class Comparer:
    """For one case."""

    def __init__(self, graph: Graph, verdict: Verdict, listener: Listener | None) -> None:
        self.nodes = {node.output: node for node in graph.nodes}
        self.verdict, self._listener = verdict, listener
        # Off for a run that the judge has added by itself.
        self.counts = True

    def blame(self, name: str, seen: Observation | None = None) -> dict[str, Any]:
        """For a node's result, as fields of a Finding. A fused one is named by its first node."""
        if name not in self.nodes:
            return {"op": "output", "value": name}
        head = self.nodes[seen.covers[0] if seen else name]
        blame = {"op": head.op, "value": name, "origin": head.origin}
        return blame | ({"shader": seen.label, "covers": seen.covers} if seen else {})

    def count(
        self, name: str, got: Array, expected: Estimate, terms: int, near: float = WEAK
    ) -> None:
        if self.counts:
            scores = self.verdict.scores
            scores[name] = scores.get(name, Score()).plus(score(got, expected, terms, near))

    def note_share(
        self, node: Node, values: Mapping[str, Estimate], got: Array, expected: Estimate
    ) -> None:
        """Not where an operand is subnormal: flushing it takes the whole bound by design."""
        operands = (values[x] for x in node.inputs if isinstance(x, str) and x in values)
        if not any(x.given and x.error.any() for x in operands):
            self.verdict.tally.note_share(node.op, share_used(got, expected))

    def result(
        self,
        node: Node,
        metas: Metas,
        values: Mapping[str, Estimate],
        got: Array,
        expected: Estimate,
        seen: Observation | None = None,
    ) -> None:
        """Judge one node's result on the inputs that the backend had."""
        covered = [self.nodes[name] for name in seen.covers] if seen else [node]
        blame, layout = self.blame(node.output, seen), seen.layout if seen else None
        is_right = False
        try:
            require_within(got, expected, "are outside their bounds", blame, layout)
            require_agreement(node, metas, values, got, expected, blame, layout)
            is_right = True
        finally:
            if self._listener and got.shape == expected.value.shape:
                self._listener(_row(covered, metas, got, expected, is_right, seen))
        self.count(node.output, got, expected, covered[0].terms(metas))
        if len(covered) == 1:
            self.note_share(node, values, got, expected)


def _row(
    covered: Sequence[Node],
    metas: Metas,
    got: Array,
    expected: Estimate,
    is_right: bool,
    seen: Observation | None,
) -> Row:
    with np.errstate(all="ignore"):
        error = distance(got, expected.value).max(initial=0, where=expected.error < np.inf)
    name, layout = covered[-1].output, seen and seen.layout
    packed = PACKED_DIMS[layout.packed_dim : layout.packed_dim + 1] if layout else ()
    return Row(
        value=name,
        ops=tuple(x.op for x in covered),
        origin=covered[0].origin,
        shape=got.shape,
        dtype=metas[name].dtype,
        wrong=not is_right,
        layout=" ".join([layout.storage, *packed]) if layout else "",
        shaders=seen.shaders if seen else (),
        error=float(error),
        share=share_used(got, expected),
    )

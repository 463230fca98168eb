"""Compares a backend's results with the reference's bounds, and scores how narrow they were."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from texeltwin.formats.case import Case
from texeltwin.fuzz.judge.row_statistics import with_fitted_statistics
from texeltwin.fuzz.verdicts.error_map import of_values
from texeltwin.fuzz.verdicts.finding import OUTPUT, Finding, FoundError, Kind, place_of
from texeltwin.fuzz.verdicts.sharpness import WEAK, Score, score, share_used
from texeltwin.fuzz.verdicts.verdict import NodeResult, Verdict
from texeltwin.reference.arithmetic import Arithmetic
from texeltwin.reference.dtypes import Array, Shape, dtype_of
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.graph import Graph, Metas, Node
from texeltwin.reference.interpreter import sharing
from texeltwin.reference.layout import PACKED_DIMS, Layout
from texeltwin.reference.op import distance
from texeltwin.reference.protocol import Observation

# A sum of more terms than this has bounds too wide to show a narrowed operand.
LONG = 256
# Called with each node's result as it is judged.
Listener = Callable[[NodeResult], object]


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
        raise FoundError(Finding(Kind.WRONG_SHAPE, message, **blame))
    accepted = expected.accepts(got)
    if not accepted.all():
        at = first_of(~accepted)
        raise FoundError(
            Finding(
                Kind.WRONG_VALUE,
                f"{(~accepted).sum()} of {accepted.size} elements {message}",
                **blame,
                **(place_of(layout.position(at)) if layout else {}),
                index=at,
                got=got[at].item(),
                expected=expected.value[at].item(),
                bound=float(expected.error[at]),
            ),
            lambda: of_values(got, expected, layout),
            (got, expected),
        )


def require_form(
    outputs: Sequence[Array], graph: Graph, metas: Metas, blame: Callable[[str], Mapping[str, Any]]
) -> None:
    """Require the right number of outputs, each of the right dtype and shape."""
    if len(outputs) != len(graph.outputs):
        message = f"{len(outputs)} outputs, not {len(graph.outputs)}"
        raise FoundError(Finding(Kind.WRONG_SHAPE, message))
    for name, got in zip(graph.outputs, outputs):
        shape, dtype = metas[name]
        if (got.shape, dtype_of(got)) != (shape, dtype):
            is_dtype = dtype_of(got) != dtype
            message = f"dtype {got.dtype}, not {dtype}" if is_dtype else f"{got.shape}, not {shape}"
            raise FoundError(Finding(Kind.WRONG_SHAPE, message, **blame(name)))


class Comparer:
    """Compares the results of one case, and keeps their scores in its verdict."""

    def __init__(self, case: Case, arithmetic: Arithmetic, listener: Listener | None) -> None:
        self.arithmetic = arithmetic
        self.nodes = {node.output: node for node in case.graph.nodes}
        self._case, self._listener = case, listener
        self.verdict = Verdict()
        # The step that is being judged.
        self.step = 0
        self.is_observed = False

    @property
    def is_asked(self) -> bool:
        """Whether the step is the case's own. One that the judge has added is not counted."""
        return self.step < len(self._case.steps)

    def blame(self, name: str, seen: Observation | None = None) -> dict[str, Any]:
        """A Finding's fields for a wrong value. Of fused nodes, they name the first."""
        if name not in self.nodes:
            return {"op": OUTPUT, "value": name}
        head = self.nodes[seen.covers[0] if seen else name]
        blame = {"op": head.op, "value": name, "origin": head.origin}
        return blame | ({"shader": seen.label, "covers": seen.covers} if seen else {})

    def blame_output(self, name: str) -> dict[str, Any]:
        """A Finding's fields for a wrong output. A node observed to be right is not to blame."""
        return {"op": OUTPUT, "value": name} if self.is_observed else self.blame(name)

    def require_outputs(
        self, outputs: Sequence[Array], expected: Sequence[Estimate], metas: Metas, message: str
    ) -> None:
        require_form(outputs, self._case.graph, metas, self.blame_output)
        for name, got, wanted in zip(self._case.graph.outputs, outputs, expected):
            require_within(got, wanted, message, self.blame_output(name))

    def require_agreement(
        self,
        node: Node,
        metas: Metas,
        values: Mapping[str, Estimate],
        got: Array,
        expected: Estimate,
        blame: Mapping[str, Any],
        layout: Layout | None = None,
    ) -> None:
        """Require that the elements of a long, normalized row share one value of its statistics."""
        if node.terms(metas) <= LONG or self.arithmetic.loosens(node.op):
            return
        if shared := sharing(node, metas, values, expected.value):
            message = "disagree with the rest of their row, whatever its sum was taken to be"
            fitted = with_fitted_statistics(got, expected, shared)
            require_within(got, fitted, message, blame, layout)

    def count(
        self, name: str, got: Array, expected: Estimate, terms: int, near: float = WEAK
    ) -> None:
        if self.is_asked:
            scores, declared = self.verdict.scores, self.arithmetic.relative.values()
            near = max([near, *(2 * x for x in declared)])
            scores[name] = scores.get(name, Score()).plus(score(got, expected, terms, near))

    def note_share(
        self, node: Node, values: Mapping[str, Estimate], got: Array, expected: Estimate
    ) -> None:
        """Record how much of its bound the error took, unless a subnormal may have been flushed."""
        operands = (values[x] for x in node.inputs if isinstance(x, str) and x in values)
        if not any(x.given and x.error.any() for x in operands):
            self.verdict.tally.note_share(node.op, share_used(got, expected))

    def judge_node(
        self,
        node: Node,
        metas: Metas,
        values: Mapping[str, Estimate],
        got: Array,
        expected: Estimate,
        seen: Observation | None = None,
        call: Sequence[Node] = (),
    ) -> None:
        """Judge one node's result on the inputs that the backend had.

        `call` has the nodes of the file's call that gave it, if the backend ran a file.
        """
        covered = [self.nodes[name] for name in seen.covers] if seen else call or [node]
        blame, layout = self.blame(node.output, seen), seen.layout if seen else None
        blame |= {"op": call[0].op, "covers": tuple(x.output for x in call)} if call else {}
        is_right = False
        try:
            require_within(got, expected, "are outside their bounds", blame, layout)
            self.require_agreement(node, metas, values, got, expected, blame, layout)
            is_right = True
        finally:
            if self._listener and got.shape == expected.value.shape:
                self._listener(
                    _node_result(node.output, covered, metas, got, expected, is_right, seen)
                )
        self.count(node.output, got, expected, covered[0].terms(metas))
        if len(covered) == 1:
            self.note_share(node, values, got, expected)


def _node_result(
    name: str,
    covered: Sequence[Node],
    metas: Metas,
    got: Array,
    expected: Estimate,
    is_right: bool,
    seen: Observation | None,
) -> NodeResult:
    with np.errstate(all="ignore"):
        error = distance(got, expected.value).max(initial=0, where=expected.error < np.inf)
    layout = seen and seen.layout
    packed = PACKED_DIMS[layout.packed_dim : layout.packed_dim + 1] if layout else ()
    return NodeResult(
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

"""Steers a campaign away from the faults that it has found, so that it has time for others."""

import random
from collections import Counter
from collections.abc import Container, Hashable, Iterator

import numpy as np

from texeltwin.formats.case import Case
from texeltwin.fuzz.reduce.causes import kernel_class
from texeltwin.fuzz.reduce.traits import unusual_attrs
from texeltwin.fuzz.verdicts.ordinary import arrays_of, is_unusual, made_ordinary
from texeltwin.reference.op import Meta

# A kind of node is avoided once it has failed this often for old causes, in over half of its cases.
_ENOUGH = 3
# Even so, this share of its cases is run, since another fault may be hiding behind the first.
_STILL_RUN = 0.1


def _kinds(case: Case, ops: Container[str] | None = None) -> Iterator[Hashable]:
    """Each node is of two kinds: some faults go with its attributes, and some with its rank."""
    graph, arrays = case.graph, list(arrays_of(case))
    data = any(np.isnan(x).any() for x in arrays), any(is_unusual(x).any() for x in arrays)
    for node in (x for x in graph.tensor_nodes if ops is None or x.op in ops):
        tensors = [graph.bounds[x] for x in node.needs if isinstance(graph.bounds[x], Meta)]
        kernel = node.op, kernel_class(node, graph), node.working_dtype(graph.bounds)[0]
        yield *kernel, data, *unusual_attrs(node)
        yield (
            *kernel,
            *((len(x.shape), name in graph.constants) for name, x in zip(node.needs, tensors)),
        )


class Steering:
    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        self._tried, self._failed = Counter[Hashable](), Counter[Hashable]()

    def _is_avoided(self, case: Case) -> bool:
        counts = ((self._failed[x], self._tried[x]) for x in _kinds(case)) if self._failed else ()
        return any(failed >= _ENOUGH and 2 * failed > tried for failed, tried in counts)

    def steered(self, case: Case) -> Case | None:
        """The case, or the same on ordinary data, or None if even that would show nothing new."""
        if not self._is_avoided(case) or self._rng.random() < _STILL_RUN:
            return case
        return None if self._is_avoided(plain := made_ordinary(case)) else plain

    def note(self, case: Case, old_fault: Container[str] = ()) -> None:
        """Count a case. `old_fault` has the ops to blame, if it failed for an old cause."""
        self._tried.update(set(_kinds(case)))
        self._failed.update(set(_kinds(case, old_fault)) if old_fault else ())

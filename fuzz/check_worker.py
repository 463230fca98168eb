"""A worker for one large case: it reports each node as it goes, and may use every core."""

from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, ClassVar

import numpy as np

from texeltwin.formats.case import Case
from texeltwin.fuzz.check_report import Row
from texeltwin.fuzz.findings import Verdict
from texeltwin.fuzz.judge import judge
from texeltwin.fuzz.worker import Worker, serve
from texeltwin.reference.dtypes import Array
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.graph import Node
from texeltwin.reference.layout import PACKED_DIMS
from texeltwin.reference.op import distance
from texeltwin.reference.protocol import Backend, Observation


class CheckWorker(Worker):
    """Its timeout is for each node, and not for the whole case."""

    environment: ClassVar[Mapping[str, str]] = {}
    _on_row: Callable[[Row], object] | None = None

    def _receive(self, timeout: float) -> Any:
        while isinstance(answer := super()._receive(timeout), Row):
            if self._on_row:
                self._on_row(answer)
        return answer

    def watch(self, case: Case, on_row: Callable[[Row], object]) -> Verdict:
        self._on_row = on_row
        try:
            return self.judge(case)
        finally:
            self._on_row = None


def _judge(case: Case, backend: Backend, pipe: Connection) -> Verdict:
    nodes = {node.output: node for node in case.graph.nodes}

    def report(node: Node, seen: Observation, got: Array, expected: Estimate) -> None:
        if got.shape != expected.value.shape:
            return
        with np.errstate(all="ignore"):
            errors = np.where(expected.error == np.inf, 0.0, distance(got, expected.value))
            # 0 / 0 is an exact answer where nothing else would do.
            share = np.fmax.reduce(errors / expected.error, None, initial=0.0)
        covered, layout = [nodes[name] for name in seen.covers], seen.layout
        packed = PACKED_DIMS[layout.packed_dim : layout.packed_dim + 1]
        row = Row(
            value=node.output,
            ops=tuple(x.op for x in covered),
            origin=covered[0].origin,
            shape=got.shape,
            dtype=case.graph.bounds[node.output].dtype,
            # As floats, large integers that differ may be no distance apart.
            ok=bool((got.dtype.kind == "f" and share < 1) or expected.accepts(got).all()),
            layout=" ".join([layout.storage, *packed]),
            shaders=seen.shaders,
            error=float(errors.max(initial=0)),
            share=float(share),
        )
        pipe.send(row)

    return judge(case, backend, report)


if __name__ == "__main__":
    serve(_judge)

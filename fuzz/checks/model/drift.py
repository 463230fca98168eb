"""What fp16 does to a model: each value against the same one in fp32."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from texeltwin.fuzz.verdicts.finding import Finding, Kind
from texeltwin.reference.dtypes import Array, widen
from texeltwin.reference.estimate import finite_size
from texeltwin.reference.graph import Graph, Node
from texeltwin.reference.interpreter import traced_runs
from texeltwin.reference.protocol import Arguments
from texeltwin.reference.rewrite import in_precision

# Sound models stay far below this (docs/checking-a-model.md), and an output of zeros is off by 1.
TOLERANCE = 0.05
_LARGEST = float(np.finfo(np.float16).max)
_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)


@dataclass(frozen=True)
class Drift:
    """How one value in fp16 compared with the same in fp32, with all earlier rounding."""

    value: str
    op: str
    origin: str
    # The largest finite magnitude in fp32.
    peak: float
    # The root mean square of the difference, as a share of that of the fp32 values. For integers
    # and booleans, the share of the elements that differ.
    error: float
    # How many elements are finite in fp32 alone.
    overflows: int
    # Whether it overflows, or its error is over the tolerance.
    lost: bool

    @property
    def mark(self) -> str:
        return "OVERFLOW" if self.overflows else "LOSS" if self.lost else "ok"

    @property
    def severity(self) -> tuple[int, float]:
        return self.overflows, self.error

    @property
    def is_saturated(self) -> bool:
        """Whether it holds a constant that was clamped to fp16's range, as a mask of -1e9 is."""
        return self.peak > _LARGEST and not self.overflows


class OutputDrift(NamedTuple):
    number: int
    step: int
    drift: Drift
    # Where an unbroken chain of lost values that ends in this output begins.
    cause: Drift

    def finding(self, tolerance: float) -> Finding:
        cause = self.cause
        if self.drift.overflows:
            kind, what = Kind.OVERFLOW, "is finite in fp32 but not in fp16"
        else:
            kind = Kind.LOST_ACCURACY
            what = f"is off by {self.drift.error:.2%} in fp16, and {tolerance:.2%} is allowed"
        how = f"an error of {cause.error:.2%}"
        if cause.overflows:
            how = f"{cause.overflows} elements that are not finite"
        size = f"the largest in fp32 is {cause.peak:.4g}"
        if cause.peak > _LARGEST:
            size += f", and fp16 holds {_LARGEST:g}"
        elif 0 < cause.peak < _SMALLEST_NORMAL:
            size += f", and fp16 loses digits below {_SMALLEST_NORMAL:.2g}"
        message = f"output {self.number} {what}. It begins here, with {how}; {size}"
        return Finding(
            kind, message, cause.op, value=cause.value, origin=cause.origin, step=self.step
        )


def _error(half: Array, full: Array) -> float:
    if full.dtype.kind != "f":  # An index is right or wrong, and never nearly right.
        return np.count_nonzero(half != full) / max(full.size, 1)
    finite = np.isfinite(full)
    both = finite & np.isfinite(half)
    size, gap = np.linalg.norm(full[both]), np.linalg.norm(half[both] - full[both])
    # An infinity or a NaN has no distance from anything, so those that changed are counted.
    changed = ~finite & (half != full) & ~(np.isnan(half) & np.isnan(full))
    return max(float(gap / size if size else gap > 0), int(changed.sum()) / max(full.size, 1))


def _compared(node: Node, half: Array, full: Array, tolerance: float) -> Drift:
    half, full = widen(half), widen(full)
    overflows = int((np.isfinite(full) & ~np.isfinite(half)).sum())
    peak, error = float(finite_size(full).max(initial=0)), float(_error(half, full))
    lost = bool(overflows) or error > tolerance
    return Drift(node.output, node.op, node.origin, peak, error, overflows, lost)


def drift(
    source: Graph, half: Graph, steps: Sequence[Arguments], tolerance: float
) -> Iterator[Drift | OutputDrift]:
    """Compare each value of `half` with `source` in fp32, and after each step its outputs.

    Both run on the reference, side by side. It stores every node's result, as a runtime with no
    fusion does, so the answer does not depend on what our backend happens to fuse.
    """
    full = in_precision(source, "fp32")
    names, outputs = {node.output for node in source.nodes}, set(half.outputs)
    positions = {node.output: i for i, node in enumerate(half.nodes)}
    # For each lost value, the first lost one that it may have taken its error from.
    causes: dict[str, Drift] = {}
    runs = zip(traced_runs(half, steps), traced_runs(full, steps))
    for step, ((_, values, nodes), (_, full_values, full_nodes)) in enumerate(runs):
        for node in nodes:
            is_own = node.output in names
            if is_own:
                wanted = next(full_values[x.output] for x in full_nodes if x.output == node.output)
            else:  # A cast that the precision put in.
                wanted = values[str(node.inputs[0])]
            row = _compared(node, values[node.output], wanted, tolerance)
            if is_own or node.output not in outputs:
                yield row
            inherited = [causes[name] for name in node.needs if name in causes]
            if row.lost or (inherited and not is_own):
                # A saturated mask does its job, so any other cause is the likelier one.
                causes[node.output] = min(
                    inherited, key=lambda x: (x.is_saturated, positions[x.value]), default=row
                )
        deque(full_nodes, 0)
        for number, (name, own) in enumerate(zip(half.outputs, full.outputs)):
            node = half.nodes[positions[name]] if name in positions else Node("output", (), name)
            row = _compared(node, values[name], full_values[own], tolerance)
            yield OutputDrift(number, step, row, causes.get(name, row))
        causes = {x.name: causes[x.next] for x in half.states if x.next in causes}

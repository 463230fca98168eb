"""Hypothesis strategies for whole cases."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from hypothesis import reject
from hypothesis import strategies as st

import texeltwin.fuzz.generate.ops  # noqa: F401  Fills the registry.
from texeltwin.backends.support import Support
from texeltwin.formats.case import Case
from texeltwin.fuzz.generate.doubling import doubled
from texeltwin.fuzz.generate.draft import GROWERS, MAX_NODES, WEIGHTS, Size, Sketch, Value
from texeltwin.fuzz.generate.large import grow_large
from texeltwin.fuzz.generate.tiers import Tier
from texeltwin.reference.dtypes import DTYPES
from texeltwin.reference.graph import Graph, Placement, State
from texeltwin.reference.inputs import Input
from texeltwin.reference.op import Meta
from texeltwin.reference.ops import OPS
from texeltwin.reference.protocol import Arguments, Options
from texeltwin.reference.strides import Arrangement, arranged

ALL_OPS = tuple(OPS)
_MAX_WORK = 2**26
_MORE = st.integers(0, 6)
# By scenario: each shrinks, grows or both, and some come back to shapes that they have seen.
_SEQUENCES = ((1, 0), (0, 1), (1, 2), (2, 1), (0, 2, 0), (1, 0, 1), (1,), (2, 0), (0, 1, 2))
_MISSING_FEATURES = (
    ("storage_8bit", "storage_16bit"),
    ("storage_8bit", "storage_16bit", "float16", "half_stores"),
)


class Focus(NamedTuple):
    """A combination that a case's last op is to have, as far as its shape permits."""

    op: str
    dtype: str
    storage: str
    packed_dim: int


class _Within(Sketch):
    """Steers toward what a backend supports. Whatever still falls outside it is rejected."""

    def __init__(
        self, draw: Callable[..., int], ops: Sequence[str], support: Support, focus: Focus | None
    ) -> None:
        super().__init__(draw, frozenset(ops))
        self.support, self.focus = support, focus
        if not support.resize:
            self.scenarios, self.metas = 1, self.metas[:1]

    def allows(self, op: str, nodes: int = 2) -> bool:
        return super().allows(op, nodes) and len(self.nodes) + nodes <= self.support.max_nodes

    def size(self, most: int = 300, least: int = 0, fixed: bool = False) -> Size:
        return super().size(most, least if self.support.empty else max(least, 1), fixed)

    def place(self, name: str, packed_dims: Sequence[int] = (0, 1, 2)) -> None:
        if self.support.layouts:
            super().place(name, packed_dims)

    def in_buffer(self, x: Value, packed_dim: int) -> Value:
        return super().in_buffer(x, packed_dim) if self.support.layouts else x

    def dtype(self, dtypes: Sequence[str] = DTYPES) -> str:
        # There is room for few ops, so they start in the last one's dtype, to make a chain.
        if not self.values and self.focus and self.focus.dtype in dtypes:
            return self.focus.dtype
        return super().dtype([x for x in dtypes if x in self.support.dtypes] or dtypes)

    def suits(self, graph: Graph) -> bool:
        support = self.support
        shapes = (x.shape for metas in self.metas for x in metas.values() if isinstance(x, Meta))
        return (
            sum(node.op in OPS for node in graph.nodes) <= support.max_nodes
            and (support.empty or all(map(all, shapes)))
            and not any(support.lacks(graph))
            and (not support.accepts or support.accepts(graph))
        )


@functools.cache
def weighted(ops: Sequence[str]) -> list[str]:
    return [op for op in ops for _ in range(WEIGHTS[op])]


@st.composite
def _one_more_op(draw: st.DrawFn, sketch: Sketch, ops: Sequence[str]) -> bool:
    """One span of draws, which Hypothesis can delete as a whole."""
    if not draw(_MORE):
        return False
    op = sketch.pick(ops)
    GROWERS[op](sketch, op, sketch.dtype(OPS[op].dtypes))
    return True


def _states(sketch: Sketch) -> list[State]:
    """Turn some inputs into state, where a value of the same shape can follow them."""
    states = []
    for x in list(sketch.inputs) if sketch.chance(10) else []:
        meta = sketch.metas[0][x.name]
        same = [
            v.name for v in sketch.values if all(metas[v.name] == meta for metas in sketch.metas)
        ]
        if isinstance(x, Input) and x.name in same and len(same) > 1 and sketch.chance(70):
            filler, rng = sketch.fillers[x.name]
            following = sketch.pick(
                [name for name in reversed(same) if name not in sketch.hidden] or [x.name]
            )
            states.append(State(x.name, filler(rng, meta.shape, -1), following))
            sketch.inputs.remove(x)
    return states


def _options(sketch: Sketch, tier: Tier) -> Options:
    """Whatever needs a new pipeline is rare, since one costs as much as ten cases."""
    limits = {}
    if tier.large:  # It meets the device's own limits.
        return Options(variants=sketch.variants, specialized=(), poison=True)
    if sketch.chance(15):
        limits["workgroups"] = sketch.integer(1, 3)
    if sketch.chance(6):
        limits |= {"image_2d": sketch.integer(1, 12), "image_3d": sketch.integer(1, 12)}
    if sketch.chance(4):
        limits["loop_iterations"] = sketch.pick((12000, 10500))
    if sketch.chance(1.2):
        limits |= dict.fromkeys(sketch.pick(_MISSING_FEATURES), 0)
    tensors = [x for x in sketch.metas[0].values() if isinstance(x, Meta)]
    if sketch.chance(0.3):
        limits["buffer_bytes"] = max(
            math.prod(x.shape) * (2 if x.dtype == "float16" else 4) for x in tensors
        )
    if any(x.dtype == "int64" for x in tensors) and sketch.chance(4):
        limits["int64"] = 0
    specialized: tuple[str, ...] = ()
    if sketch.chance(1.2):  # Tuned kernels have the most code that only this form has.
        names = [x.name for x in sketch.values]
        specialized = (sketch.pick([*sketch.variants] * len(names) + names),)
    return Options(limits=limits, variants=sketch.variants, specialized=specialized, poison=True)


def _arrangements(sketch: Sketch) -> dict[str, Arrangement]:
    """For inputs that are channels-last, transposed, or strided views of larger arrays."""
    ways = {}
    for x in sketch.inputs if sketch.chance(12) else ():
        if isinstance(x, Input) and (rank := len(x.dims)):
            dims = range(rank)
            order = sketch.pick(((0, *dims[2:], *dims[1:2]), dims, sketch.shuffled(dims)))
            ways[x.name] = Arrangement(tuple(order), sketch.pick((None, None, *dims[-2:])))
    return ways


def _arguments(sketch: Sketch, scenario: int, ways: dict[str, Arrangement]) -> Arguments:
    arguments = []
    for x in sketch.inputs:
        known = sketch.metas[scenario][x.name]
        if isinstance(x, Input):
            filler, rng = sketch.fillers[x.name]
            known = filler(rng, known.shape, scenario)
            known = arranged(known, ways[x.name]) if x.name in ways else known
        arguments.append(known)
    return arguments


def _finish(sketch: Sketch, state: bool, layouts: bool, tier: Tier) -> Case:
    used = {name for node in sketch.nodes for name in node.inputs if node.op in OPS}
    outputs = [node.output for node in sketch.nodes if node.op in OPS and node.output not in used]
    if sketch.chance(20):
        outputs.append(sketch.pick([x.name for x in sketch.values if x.name not in sketch.hidden]))
    states = _states(sketch) if state else []
    graph = Graph(
        tuple(sketch.inputs),
        tuple(sketch.nodes),
        tuple(outputs),
        sketch.constants,
        tuple(states),
        sketch.placements,
    )
    options = Options()
    if tier.release and sketch.chance(60):
        graph = replace(graph, placements={})
    elif layouts and not tier.release:
        options = _options(sketch, tier)
    sequence: Sequence[int | None] = (0,)
    if any(metas != sketch.metas[0] for metas in sketch.metas):
        sequence = sketch.pick(_SEQUENCES)[: 2 if tier.large else None]
    if states:
        sequence = (*sequence, *sketch.pick(((0,), (None, 0))))
    ways = _arrangements(sketch)
    steps = (x if x is None else _arguments(sketch, x, ways) for x in sequence)
    return Case(graph, options, tuple(steps))


def _is_large(graph: Graph) -> bool:
    """And yet not so large that checking it would take minutes."""
    tensors = [x.shape for x in graph.bounds.values() if isinstance(x, Meta)]
    nodes = [x for x in graph.nodes if x.op in OPS and x.op != "cumsum"]
    work = sum(math.prod(graph.bounds[x.output].shape) * x.terms(graph.bounds) for x in nodes)
    longest = max(max(x, default=0) for x in tensors)
    return (longest >= 1000 or max(map(math.prod, tensors)) >= 10_000) and work <= _MAX_WORK


def draw_case(
    draw: Callable[..., int],
    ops: Sequence[str] = ALL_OPS,
    focus: Focus | None = None,
    tier: Tier = Tier(),
    support: Support | None = None,
) -> Case:
    sketch = _Within(draw, ops, support, focus) if support else Sketch(draw, frozenset(ops))
    state, layouts = (support.state, support.layouts) if support else (True, True)
    most = min(support.max_nodes - 2, MAX_NODES - 6) if support else MAX_NODES - 6
    # Each node of a release build needs a pipeline of its own.
    most = -1 if tier.large else min(most, 0) if tier.release else most
    choices = weighted(tuple(ops))
    # Where a backend picks the layouts, what counts is how varied the earlier ops are.
    more = _one_more_op(sketch, choices if layouts else ops)
    # An op adds up to three nodes. The one that every case has comes last, so that it can meet
    # whatever the others make.
    while len(sketch.nodes) <= most and draw(more):
        pass
    sketch.is_last = True
    op = focus.op if focus and sketch.chance(99) else sketch.pick(choices)
    dtype = focus.dtype if focus and op == focus.op else sketch.dtype(OPS[op].dtypes)
    result = (grow_large if tier.large else GROWERS[op])(sketch, op, dtype)
    if focus and op == focus.op and layouts:
        sketch.placements[result.name] = Placement(focus.storage, focus.packed_dim)
    if tier.large and sketch.chance(25):
        draw(more)
    case = _finish(sketch, state, layouts, tier)
    if isinstance(sketch, _Within) and not sketch.suits(case.graph):
        reject()
    if tier.large and not _is_large(case.graph):
        reject()
    is_short = 2 * len(sketch.nodes) <= MAX_NODES
    if not (support or tier.large) and is_short and sketch.chance(3):
        return doubled(case, sketch.pick((0, 0, 1)))
    return case

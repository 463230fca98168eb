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
from texeltwin.fuzz.generate.draft import GENERATORS, MAX_NODES, WEIGHTS, Draft, Size, Value
from texeltwin.fuzz.generate.large import generate_large
from texeltwin.fuzz.generate.tiers import Tier
from texeltwin.fuzz.verdicts.ordinary import made_ordinary
from texeltwin.reference.dtypes import DTYPES, FLOATS
from texeltwin.reference.graph import Graph, Placement, State
from texeltwin.reference.inputs import Input
from texeltwin.reference.op import Meta
from texeltwin.reference.ops import OPS
from texeltwin.reference.protocol import Arguments, Options
from texeltwin.reference.strides import Arrangement, arranged

ALL_OPS = tuple(OPS)
_MAX_WORK = 2**26
_INFINITE_AT_ZERO = ("rsqrt", "log", "log10", "reciprocal")
_MORE = st.integers(0, 6)
# Orders in which to run the scenarios. Each shrinks, grows or both, and some repeat a shape.
_SEQUENCES = ((1, 0), (0, 1), (1, 2), (2, 1), (0, 2, 0), (1, 0, 1), (1,), (2, 0), (0, 1, 2))
_MISSING_FEATURES = (
    ("storage_8bit", "storage_16bit"),
    ("storage_8bit", "storage_16bit", "float16", "half_stores"),
)


class Combination(NamedTuple):
    """An op, its dtype and the layout of its result. A case's `focus` is that of its last op."""

    op: str
    dtype: str
    storage: str
    packed_dim: int


class _SupportedDraft(Draft):
    """A draft that steers toward what a backend supports. Anything else is rejected later."""

    def __init__(
        self,
        draw: Callable[..., int],
        ops: Sequence[str],
        support: Support,
        focus: Combination | None,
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

    def with_spoilt_padding(self, x: Value) -> Value:
        ops = [op for op in _INFINITE_AT_ZERO if self.allows(op)]
        if not (ops and x.dtype in FLOATS and x.name in self.fillers and self.chance(20)):
            return x
        self.fillers[x.name] = self._filler("positive", x.dtype), self.fillers[x.name][1]
        return self.node(self.pick(ops), x)

    def dtype(self, dtypes: Sequence[str] = DTYPES) -> str:
        # There is room for few ops, so they start in the last one's dtype, to make a chain.
        if not self.values and self.focus and self.focus.dtype in dtypes:
            return self.focus.dtype
        return super().dtype([x for x in dtypes if x in self.support.dtypes] or dtypes)

    def suits(self, graph: Graph) -> bool:
        support = self.support
        shapes = (x.shape for metas in self.metas for x in metas.values() if isinstance(x, Meta))
        return (
            len(graph.tensor_nodes) <= support.max_nodes
            and (support.empty or all(map(all, shapes)))
            and not any(support.lacks(graph))
            and (not support.accepts or support.accepts(graph))
        )


@functools.cache
def weighted(ops: Sequence[str]) -> list[str]:
    """The ops, each repeated as often as its weight."""
    return [op for op in ops for _ in range(WEIGHTS[op])]


@st.composite
def _one_more_op(draw: st.DrawFn, draft: Draft, ops: Sequence[str]) -> bool:
    """Perhaps add an op. As a strategy of its own, Hypothesis can delete its draws together."""
    if not draw(_MORE):
        return False
    op = draft.pick(ops)
    GENERATORS[op](draft, op, draft.dtype(OPS[op].dtypes))
    return True


def _states(draft: Draft) -> list[State]:
    """Turn some inputs into state, where a value of the same shape can follow them."""
    states = []
    for x in list(draft.inputs) if draft.chance(10) else []:
        meta = draft.metas[0][x.name]
        same = [v.name for v in draft.values if all(metas[v.name] == meta for metas in draft.metas)]
        if isinstance(x, Input) and x.name in same and len(same) > 1 and draft.chance(70):
            filler, rng = draft.fillers[x.name]
            following = draft.pick(
                [name for name in reversed(same) if name not in draft.hidden] or [x.name]
            )
            states.append(State(x.name, filler(rng, meta.shape, -1), following))
            draft.inputs.remove(x)
    return states


def _options(draft: Draft, tier: Tier) -> Options:
    """Draw build options. Those that need a new pipeline are rare: one costs ten cases."""
    limits = {}
    if tier.large:  # A large case reaches the device's real limits.
        return Options(variants=draft.variants, specialized=(), poison=True)
    if draft.chance(15):
        limits["workgroups"] = draft.integer(1, 3)
    if draft.chance(6):
        limits |= {"image_2d": draft.integer(1, 12), "image_3d": draft.integer(1, 12)}
    if draft.chance(4):
        limits["loop_iterations"] = draft.pick((12000, 10500))
    if draft.chance(1.2):
        limits |= dict.fromkeys(draft.pick(_MISSING_FEATURES), 0)
    tensors = [x for x in draft.metas[0].values() if isinstance(x, Meta)]
    if draft.chance(0.3):
        limits["buffer_bytes"] = max(
            math.prod(x.shape) * (2 if x.dtype == "float16" else 4) for x in tensors
        )
    if any(x.dtype == "int64" for x in tensors) and draft.chance(4):
        limits["int64"] = 0
    specialized: tuple[str, ...] = ()
    if draft.chance(1.2):  # Tuned kernels have the most code that only this form has.
        names = [x.name for x in draft.values]
        specialized = (draft.pick([*draft.variants] * len(names) + names),)
    return Options(limits=limits, variants=draft.variants, specialized=specialized, poison=True)


def _arrangements(draft: Draft) -> dict[str, Arrangement]:
    """Now and then make inputs channels-last, transposed, or strided views of larger arrays."""
    strides = {}
    for x in draft.inputs if draft.chance(12) else ():
        if isinstance(x, Input) and (rank := len(x.dims)):
            dims = range(rank)
            order = draft.pick(((0, *dims[2:], *dims[1:2]), dims, draft.shuffled(dims)))
            strides[x.name] = Arrangement(tuple(order), draft.pick((None, None, *dims[-2:])))
    return strides


def _arguments(draft: Draft, scenario: int, strides: dict[str, Arrangement]) -> Arguments:
    arguments = []
    for x in draft.inputs:
        known = draft.metas[scenario][x.name]
        if isinstance(x, Input):
            filler, rng = draft.fillers[x.name]
            known = filler(rng, known.shape, scenario)
            known = arranged(known, strides[x.name]) if x.name in strides else known
        arguments.append(known)
    return arguments


def _finish(draft: Draft, state: bool, layouts: bool, tier: Tier) -> Case:
    used = {name for node in draft.nodes for name in node.inputs if node.op in OPS}
    outputs = [node.output for node in draft.nodes if node.op in OPS and node.output not in used]
    if draft.chance(20):
        outputs.append(draft.pick([x.name for x in draft.values if x.name not in draft.hidden]))
    states = _states(draft) if state else []
    graph = Graph(
        tuple(draft.inputs),
        tuple(draft.nodes),
        tuple(outputs),
        draft.constants,
        tuple(states),
        draft.placements,
    )
    options = Options()
    if tier.release and draft.chance(60):
        graph = replace(graph, placements={})
    elif layouts and not tier.release:
        options = _options(draft, tier)
    sequence: Sequence[int | None] = (0,)
    if any(metas != draft.metas[0] for metas in draft.metas):
        sequence = draft.pick(_SEQUENCES)[: 2 if tier.large else None]
    if states:
        sequence = (*sequence, *draft.pick(((0,), (None, 0))))
    strides = _arrangements(draft)
    steps = (x if x is None else _arguments(draft, x, strides) for x in sequence)
    return Case(graph, options, tuple(steps))


def _is_large(graph: Graph) -> bool:
    """Whether the graph is large, but not so large that checking it would take minutes."""
    tensors = [x.shape for x in graph.bounds.values() if isinstance(x, Meta)]
    nodes = [x for x in graph.tensor_nodes if not x.definition.scans]
    work = sum(math.prod(graph.bounds[x.output].shape) * x.terms(graph.bounds) for x in nodes)
    longest = max(max(x, default=0) for x in tensors)
    return (longest >= 1000 or max(map(math.prod, tensors)) >= 10_000) and work <= _MAX_WORK


def draw_case(
    draw: Callable[..., int],
    ops: Sequence[str] = ALL_OPS,
    focus: Combination | None = None,
    tier: Tier = Tier(),
    support: Support | None = None,
    is_ordinary: bool = False,
) -> Case:
    draft = _SupportedDraft(draw, ops, support, focus) if support else Draft(draw, frozenset(ops))
    state, layouts = (support.state, support.layouts) if support else (True, True)
    most = min(support.max_nodes - 2, MAX_NODES - 6) if support else MAX_NODES - 6
    # Each node of a release build needs a pipeline of its own.
    most = -1 if tier.large else min(most, 0) if tier.release else most
    choices = weighted(tuple(ops))
    # Where a backend picks the layouts, what counts is how varied the earlier ops are.
    more = _one_more_op(draft, choices if layouts else ops)
    # An op adds up to three nodes. The one that every case has comes last, so that it can meet
    # whatever the others make.
    while len(draft.nodes) <= most and draw(more):
        pass
    draft.is_last = True
    op = focus.op if focus and draft.chance(99) else draft.pick(choices)
    dtype = focus.dtype if focus and op == focus.op else draft.dtype(OPS[op].dtypes)
    result = (generate_large if tier.large else GENERATORS[op])(draft, op, dtype)
    if focus and op == focus.op and layouts:
        draft.placements[result.name] = Placement(focus.storage, focus.packed_dim)
    if tier.large and draft.chance(25):
        draw(more)
    case = _finish(draft, state, layouts, tier)
    case = made_ordinary(case) if is_ordinary else case
    if isinstance(draft, _SupportedDraft) and not draft.suits(case.graph):
        reject()
    if tier.large and not _is_large(case.graph):
        reject()
    is_short = 2 * len(draft.nodes) <= MAX_NODES
    if not (support or tier.large) and is_short and draft.chance(3):
        return doubled(case, draft.pick((0, 0, 1)))
    return case

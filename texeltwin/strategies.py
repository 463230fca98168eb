"""Hypothesis strategies for users' own tests (docs/testing-your-runtime.md)."""

from collections.abc import Sequence
from typing import Any

from hypothesis import reject
from hypothesis import strategies as st

from texeltwin.backends.registry import resolve
from texeltwin.backends.support import BackendInfo, Support
from texeltwin.formats.case import Case
from texeltwin.fuzz.generate.cases import ALL_OPS, draw_case
from texeltwin.fuzz.generate.draft import Draft
from texeltwin.fuzz.generate.tiers import Tier
from texeltwin.reference.dtypes import Shape
from texeltwin.reference.errors import Error, require
from texeltwin.reference.graph import Graph
from texeltwin.reference.layout import DEFAULT_AXIS_MAP, MAX_RANK, STORAGES, Layout
from texeltwin.reference.protocol import Backend

__all__ = ["cases", "graphs", "layouts", "resizes", "shapes"]


class _Drawn(Case):
    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis would print every array in full."""
        printer.text(f"<Case of {self.graph!r} and {len(self.steps)} steps>")


@st.composite
def shapes(draw: st.DrawFn, ranks: Sequence[int] = (1, 2, 3, 4), empty: bool = False) -> Shape:
    """Small shapes, with every remainder modulo four and now and then one long dim."""
    require(ranks and set(ranks) <= set(range(MAX_RANK + 1)), f"ranks must be from 0 to {MAX_RANK}")
    draft = Draft(draw, ())
    return tuple(map(min, draft.sizes(draft.pick(ranks), least=0 if empty else 1)))


@st.composite
def layouts(
    draw: st.DrawFn,
    ranks: Sequence[int] = (1, 2, 3, 4),
    storages: Sequence[str] = STORAGES,
    packed_dims: Sequence[int] = (0, 1, 2),
    axis_maps: Sequence[Shape] = (DEFAULT_AXIS_MAP,),
) -> Layout:
    """Layouts of such shapes as the storage can hold."""
    packed_dim, storage = draw(st.sampled_from(packed_dims)), draw(st.sampled_from(storages))
    form = packed_dim, storage, draw(st.sampled_from(axis_maps))
    Layout((), *form)  # Validates the arguments.
    sizes = draw(shapes(ranks))
    try:
        return Layout(sizes, *form)
    except Error:
        reject()


def resizes(layout: Layout, max_steps: int = 4) -> st.SearchStrategy[list[Layout]]:
    """Sequences of virtual resizes, which shrink and grow back within the layout's allocation."""
    sizes = st.tuples(*(st.integers(min(size, 1), size) for size in layout.sizes))
    return st.lists(sizes.map(layout.resize), min_size=1, max_size=max_steps)


def cases(
    backend: str | Backend | None = None, ops: Sequence[str] = ALL_OPS, large: bool = False
) -> st.SearchStrategy[Case]:
    """Graphs, each with data for a sequence of runs at changing shapes, that suit the backend."""
    ops = tuple(Support(ops).ops)  # Validates them.
    support = None if backend is None else BackendInfo.of(resolve(backend)).support
    usable = support.usable(ops) if support else ops

    @st.composite
    def case(draw: st.DrawFn) -> Case:
        return _Drawn(**vars(draw_case(draw, usable, None, Tier(large), support=support)))

    return case()


def graphs(
    backend: str | Backend | None = None, ops: Sequence[str] = ALL_OPS
) -> st.SearchStrategy[Graph]:
    return cases(backend, ops).map(lambda case: case.graph)

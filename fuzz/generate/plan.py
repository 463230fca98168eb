"""The case that each number of a campaign stands for, in an order that covers every op early."""

import functools
import itertools
import random
from collections.abc import Iterable, Sequence

from texeltwin.backends.support import Support
from texeltwin.formats.case import Case
from texeltwin.fuzz.generate.cases import ALL_OPS, Focus, draw_case, weighted
from texeltwin.fuzz.generate.seeded import Drawer, Recipe
from texeltwin.fuzz.generate.tiers import tier_of
from texeltwin.reference.dtypes import DTYPES, FLOATS
from texeltwin.reference.layout import PACKED_DIMS, STORAGES
from texeltwin.reference.ops import OPS


def combinations(ops: Iterable[str]) -> list[Focus]:
    """Each op with each of its dtypes, and each layout of its result."""
    return [
        Focus(op, dtype, storage, packed_dim)
        for op in ops
        for dtype, storage, packed_dim in itertools.product(
            OPS[op].dtypes, STORAGES, range(len(PACKED_DIMS))
        )
        if storage == "buffer"
        or not (dtype == "int64" or op.startswith("arg") or op.endswith("indices"))
    ]


def _schedule(seed: str, ops: Sequence[str], support: Support | None) -> list[Focus]:
    """Every combination once, with the ops taking turns so that all of them come up early."""
    dtypes = support.dtypes if support else DTYPES
    if support and not support.layouts:  # With no layouts to cover, the richer ops get more turns.
        ops = weighted(tuple(ops))
    rng = random.Random(seed)
    by_op = [
        [x for x in combinations([op]) if x.dtype in dtypes] for op in rng.sample(ops, len(ops))
    ]
    turns = itertools.zip_longest(*(rng.sample(x, len(x)) for x in by_op))
    return [focus for turn in turns for focus in turn if focus]


def _rare_schedule(seed: str, ops: Sequence[str], support: Support | None) -> list[Focus]:
    """For a tier with few cases. Ops that combine many elements have the most to lose at size."""
    rng, dtypes = random.Random(seed), support.dtypes if support else DTYPES

    def focus(op: str) -> Focus:
        options = [x for x in combinations([op]) if x.dtype in dtypes]
        return rng.choice(options + [x for x in options if x.dtype in FLOATS] * 5)

    turns = [op for op in weighted(tuple(ops)) for _ in range(3 if OPS[op].terms else 1)]
    return list(map(focus, rng.sample(turns, len(turns))))


class Plan:
    """`has_release` is for our Vulkan twin, whose release build has other kernels."""

    def __init__(
        self,
        seed: int,
        ops: Sequence[str] = ALL_OPS,
        sizes: str = "all",
        support: Support | None = None,
        has_release: bool = True,
    ) -> None:
        self._seed, self._sizes, self._has_release = seed, sizes, has_release
        ops = support.usable(ops) if support else ops
        self.drawer = Drawer(ops, functools.partial(draw_case, support=support))
        # A new order for each lap, so that a device with every n-th case meets all combinations.
        self._lap = functools.lru_cache(2)(lambda x: _schedule(f"{seed} {x}", ops, support))
        self._rare_lap = functools.lru_cache(4)(
            lambda x, large: _rare_schedule(f"{seed} {x} {large}", ops, support)
        )
        self._lap_lengths = len(self._lap(0)), len(self._rare_lap(0, True))

    def draw(self, number: int) -> tuple[Recipe, Case] | None:
        """None if the backend accepts none of several attempts."""
        rng = random.Random(f"{self._seed} case {number}")
        tier, count = tier_of(number, self._sizes, self._has_release)
        lap, turn = divmod(count if any(tier) else number, self._lap_lengths[any(tier)])
        focus = (self._rare_lap(lap, tier.large) if any(tier) else self._lap(lap))[turn]
        return self.drawer.fresh(rng, focus, tier)

"""The case that each number of a campaign stands for, in an order that covers every op early."""

import functools
import itertools
import random
from collections.abc import Iterable, Sequence

from texeltwin.backends.support import Support
from texeltwin.formats.case import Case
from texeltwin.fuzz.generate.cases import ALL_OPS, Combination, draw_case, weighted
from texeltwin.fuzz.generate.seeded import CaseDrawer, Recipe
from texeltwin.fuzz.generate.tiers import tier_of
from texeltwin.reference.dtypes import DTYPES, FLOATS
from texeltwin.reference.layout import PACKED_DIMS, STORAGES
from texeltwin.reference.ops import OPS


def combinations(ops: Iterable[str]) -> list[Combination]:
    """Each op with each of its dtypes, and each layout of its result."""
    return [
        Combination(op, dtype, storage, packed_dim)
        for op in ops
        for dtype, storage, packed_dim in itertools.product(
            OPS[op].dtypes, STORAGES, range(len(PACKED_DIMS))
        )
        if storage == "buffer" or not (dtype == "int64" or OPS[op].gives_indices)
    ]


def _schedule(seed: str, ops: Sequence[str], support: Support | None) -> list[Combination]:
    """Every combination once, with the ops in round robin so that all of them come up early."""
    dtypes = support.dtypes if support else DTYPES
    if support and not support.layouts:  # With no layouts to cover, complex ops come more often.
        ops = weighted(tuple(ops))
    rng = random.Random(seed)
    by_op = [
        [x for x in combinations([op]) if x.dtype in dtypes] for op in rng.sample(ops, len(ops))
    ]
    rounds = itertools.zip_longest(*(rng.sample(x, len(x)) for x in by_op))
    return [focus for each in rounds for focus in each if focus]


def _rare_schedule(seed: str, ops: Sequence[str], support: Support | None) -> list[Combination]:
    """The schedule of a tier with few cases. It favours reductions, which size affects most."""
    rng, dtypes = random.Random(seed), support.dtypes if support else DTYPES

    def focus(op: str) -> Combination:
        options = [x for x in combinations([op]) if x.dtype in dtypes]
        return rng.choice(options + [x for x in options if x.dtype in FLOATS] * 5)

    repeated = [op for op in weighted(tuple(ops)) for _ in range(3 if OPS[op].terms else 1)]
    return list(map(focus, rng.sample(repeated, len(repeated))))


class Plan:
    """Maps numbers to cases. `has_release` says that release builds have kernels of their own."""

    def __init__(
        self,
        seed: int,
        ops: Sequence[str] = ALL_OPS,
        sizes: str = "all",
        support: Support | None = None,
        has_release: bool = True,
        data: str = "all",
    ) -> None:
        self._seed, self._sizes, self._has_release = seed, sizes, has_release
        ops = support.usable(ops) if support else ops
        build = functools.partial(draw_case, support=support, is_ordinary=data == "ordinary")
        self.drawer = CaseDrawer(ops, build)
        # A new order for each cycle, so that a device with every n-th case meets all combinations.
        self._cycle = functools.lru_cache(2)(lambda x: _schedule(f"{seed} {x}", ops, support))
        self._rare_cycle = functools.lru_cache(4)(
            lambda x, large: _rare_schedule(f"{seed} {x} {large}", ops, support)
        )
        self._cycle_lengths = len(self._cycle(0)), len(self._rare_cycle(0, True))

    def draw(self, number: int) -> tuple[Recipe, Case] | None:
        """The case of this number, or None if the backend accepts none of several attempts."""
        rng = random.Random(f"{self._seed} case {number}")
        tier, count = tier_of(number, self._sizes, self._has_release)
        cycle, position = divmod(count if any(tier) else number, self._cycle_lengths[any(tier)])
        focus = (self._rare_cycle(cycle, tier.large) if any(tier) else self._cycle(cycle))[position]
        return self.drawer.fresh(rng, focus, tier)

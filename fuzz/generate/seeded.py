"""Draws cases with Hypothesis, and has it shrink one that fails.

Cases come through `fuzz_one_input`, from seeded bytes. Hypothesis's own generation would spend most
of a campaign on near copies of earlier cases, and mixes in constants from whichever modules happen
to be loaded, so that one seed would not give the same cases in every worker.
"""

import contextlib
import os
import random
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis import strategies as st
from hypothesis.database import ExampleDatabase, InMemoryExampleDatabase
from hypothesis.errors import Flaky
from platformdirs import user_cache_path

from texeltwin.formats.case import Case
from texeltwin.fuzz.generate.cases import ALL_OPS, Combination, draw_case
from texeltwin.fuzz.generate.tiers import Tier

# More random bytes than any case uses.
ENTROPY_BYTES = 4096
_ATTEMPTS = 20


def keep_hypothesis_files_in_cache() -> None:
    """Keep Hypothesis from leaving a folder here. It sets a variable, so only commands call it."""
    folder = user_cache_path("texeltwin") / "hypothesis"
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(folder))


class Recipe(NamedTuple):
    """Everything that determines a case."""

    entropy: bytes
    focus: Combination | None
    tier: Tier = Tier()


class _StillFailsError(Exception):
    pass


class _OutOfTime(BaseException):
    """Not an Exception, so that Hypothesis lets it through."""


class CaseDrawer:
    """Draws and shrinks the cases of `build`, which has the signature of `draw_case`."""

    def __init__(
        self, ops: Sequence[str] = ALL_OPS, build: Callable[..., Case] = draw_case
    ) -> None:
        self._ops, self._build = ops, build
        self._recipe = Recipe(b"", None)
        self._drawn: list[Case] = []
        self._draw = self._test(self._drawn.append, None).hypothesis.fuzz_one_input  # type: ignore[attr-defined]

    def _test(
        self, check: Callable[[Case], None], database: ExampleDatabase | None
    ) -> Callable[[], None]:
        @st.composite
        def cases(draw: st.DrawFn) -> Case:
            return self._build(draw, self._ops, self._recipe.focus, self._recipe.tier)

        @settings(
            database=database,
            derandomize=False,
            deadline=None,
            phases=[Phase.reuse, Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
            verbosity=Verbosity.quiet,
        )
        @seed(0)  # For shrinking. Outside `settings`, it would turn the database off.
        @given(cases())
        def test(case: Case) -> None:
            check(case)

        return test

    def draw(self, recipe: Recipe) -> Case | None:
        """The recipe's case, or None if `build` rejects it."""
        self._recipe = recipe
        self._draw(recipe.entropy)
        return self._drawn.pop() if self._drawn else None

    def fresh(
        self, rng: random.Random, focus: Combination | None = None, tier: Tier = Tier()
    ) -> tuple[Recipe, Case] | None:
        """A new random case, or None if `build` rejects several in a row."""
        recipes = (Recipe(rng.randbytes(ENTROPY_BYTES), focus, tier) for _ in range(_ATTEMPTS))
        return next(((x, case) for x in recipes if (case := self.draw(x))), None)

    def shrink(self, recipe: Recipe, still_fails: Callable[[Case], bool], seconds: float) -> None:
        """Call `still_fails` on ever simpler cases, for about that long at most."""
        deadline = time.monotonic() + seconds

        def check(case: Case) -> None:
            if time.monotonic() > deadline:
                raise _OutOfTime
            if still_fails(case):
                raise _StillFailsError

        self._recipe = recipe
        test = self._test(check, InMemoryExampleDatabase())
        with contextlib.suppress(_OutOfTime, _StillFailsError, Flaky):
            try:
                test.hypothesis.fuzz_one_input(recipe.entropy)  # type: ignore[attr-defined]
            except _StillFailsError:
                test()  # It finds that failure in the database, and shrinks it.

"""A campaign's work: seeded batches of cases, each the same on whichever worker it runs."""

import functools
import itertools
import random
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from texeltwin.backends.registry import Target
from texeltwin.formats.case import Case, dumps
from texeltwin.fuzz.drawing import Drawer, Recipe
from texeltwin.fuzz.findings import Tally, Verdict
from texeltwin.fuzz.isolate import SmallestIsolated, isolated
from texeltwin.fuzz.reduce import Smallest, size
from texeltwin.fuzz.strategies import ALL_OPS, Focus, draw_case
from texeltwin.fuzz.worker import TIMEOUT, Worker
from texeltwin.reference.dtypes import DTYPES
from texeltwin.reference.layout import PACKED_DIMS, STORAGES, ceil_div
from texeltwin.reference.ops import OPS

BATCH_SIZE = 100
_PROGRESS_SECONDS = 0.5
# Takes what a worker has to tell, as plain data that can cross to another host.
Send = Callable[[dict[str, Any]], None]


@dataclass(frozen=True)
class Campaign:
    """It ends after `seconds` or after `examples` cases, whichever is given and comes first."""

    seed: int
    seconds: float | None = None
    examples: int | None = None
    ops: tuple[str, ...] = ALL_OPS
    target: Target = Target()
    # For each finding. All shrinking ends this long after the campaign's own time does.
    shrink_seconds: float = 8
    timeout: float = TIMEOUT
    # A worker stops once it has found this many causes.
    max_findings: int | None = None

    @property
    def batches(self) -> int | None:
        return None if self.examples is None else ceil_div(self.examples, BATCH_SIZE)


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


def _schedule(seed: int, ops: Sequence[str], dtypes: Collection[str]) -> list[Focus]:
    """Every combination once, with the ops taking turns so that all of them come up early."""
    rng = random.Random(seed)
    by_op = [
        [x for x in combinations([op]) if x.dtype in dtypes] for op in rng.sample(ops, len(ops))
    ]
    turns = itertools.zip_longest(*(rng.sample(x, len(x)) for x in by_op))
    return [focus for turn in turns for focus in turn if focus]


class Runner:
    """Runs batches on one worker."""

    def __init__(self, campaign: Campaign, worker: Worker, send: Send) -> None:
        self._campaign, self._worker, self._send = campaign, worker, send
        support = worker.support
        ops = support.usable(campaign.ops) if support else campaign.ops
        self._drawer = Drawer(ops, functools.partial(draw_case, support=support))
        self._schedule = _schedule(campaign.seed, ops, support.dtypes if support else DTYPES)
        self._deadline = time.monotonic() + (campaign.seconds or float("inf"))
        self._causes: set[str] = set()
        self._tally, self._told = Tally(), 0.0
        send({"device": worker.description})

    def _cases(self, batches: Iterable[int]) -> Iterator[tuple[Recipe, Case]]:
        campaign = self._campaign
        for batch in batches:
            rng = random.Random(f"{campaign.seed} {batch}")
            for number in range(batch * BATCH_SIZE, (batch + 1) * BATCH_SIZE):
                if number == campaign.examples or time.monotonic() > self._deadline:
                    return
                if drawn := self._drawer.fresh(rng, self._schedule[number % len(self._schedule)]):
                    yield drawn

    def run(self, first: int, step: int) -> None:
        """Every `step`-th batch from `first` on, until the campaign ends."""
        last = self._campaign.batches
        cases = self._cases(
            itertools.count(first, step) if last is None else range(first, last, step)
        )
        try:
            current = next(cases, None)
            while current and len(self._causes) != self._campaign.max_findings:
                recipe, case = current
                self._worker.send(case)
                current = next(cases, None)  # Drawn while the child works.
                verdict = self._worker.verdict()
                self._tally += verdict.tally
                if verdict.finding:
                    self._found(recipe, case, verdict)
                if time.monotonic() - self._told > _PROGRESS_SECONDS:
                    self._tell()
        finally:
            self._tell()

    def _tell(self) -> None:
        tally, self._tally, self._told = self._tally, Tally(), time.monotonic()
        self._send({"tally": tally.plain()})

    def _found(self, recipe: Recipe, case: Case, verdict: Verdict) -> None:
        # Our Vulkan twin names the guilty node itself.
        black_box = self._campaign.target.backend != "vulkan"
        if black_box:
            case, verdict = isolated(case, verdict, self._worker.judge)
        assert verdict.finding
        cause = verdict.finding.cause
        self._send({"again": cause})
        if cause in self._causes:
            return
        self._causes.add(cause)
        self._report(case, verdict, intermittent=False)  # Before shrinking can be interrupted.
        budget = self._campaign.shrink_seconds
        smallest = (SmallestIsolated if black_box else Smallest)(case, verdict, self._worker.judge)
        if budget and not smallest.still_fails(case):
            self._report(case, verdict, intermittent=True)
        elif budget:
            self._drawer.shrink(
                recipe,
                smallest.still_fails,
                min(budget, self._deadline + budget - time.monotonic()),
            )
            smallest.cut_down()
            self._report(smallest.case, smallest.verdict, intermittent=False)

    def _report(self, case: Case, verdict: Verdict, intermittent: bool) -> None:
        assert verdict.finding
        note = {
            "found": str(verdict.finding),
            "device": self._worker.description,
            "seed": self._campaign.seed,
        }
        self._send(
            {
                "finding": asdict(verdict.finding),
                "case": dumps(replace(case, note=note)),
                "size": size(case),
                "intermittent": intermittent,
            }
        )

"""A worker's job: draws the case of each number, has it judged, and hands each failure on."""

import functools
import itertools
import math
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from texeltwin.formats.case import Case
from texeltwin.fuzz.campaign.messages import Message, Send
from texeltwin.fuzz.campaign.steering import Steering
from texeltwin.fuzz.campaign.triage import Triage
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.child_process.smoke_test import require_started
from texeltwin.fuzz.generate.cases import ALL_OPS
from texeltwin.fuzz.generate.plan import Plan
from texeltwin.fuzz.generate.seeded import Recipe
from texeltwin.fuzz.reduce import passes
from texeltwin.fuzz.settings import Settings
from texeltwin.fuzz.verdicts.tally import Tally
from texeltwin.fuzz.verdicts.verdict import Verdict

_PROGRESS_SECONDS = 0.5
# A remote backend gets as many cases at once as take it about this long, up to this many.
_REMOTE_SECONDS, _REMOTE_CASES = 4.0, 128


class _Drawn(NamedTuple):
    number: int
    recipe: Recipe
    case: Case


def case_numbers(settings: Settings) -> range:
    """The numbers of the cases in this campaign, or in this shard of it."""
    return range(settings.shard[0] - 1, settings.examples or sys.maxsize, settings.shard[1])


class Runner:
    """Runs batches of case numbers on one child process."""

    def __init__(self, settings: Settings, child: ChildProcess, send: Send) -> None:
        self._settings, self._child, self._send = settings, child, send
        info, seed = child.info, settings.seed or 0
        ops = settings.ops or ALL_OPS
        self._plan = Plan(
            seed, ops, settings.sizes, info.support, not info.is_black_box, settings.data
        )
        self._deadline = time.monotonic() + (settings.seconds or math.inf)
        known, note = (
            settings.known_on(info.description),
            {"device": info.description, "seed": settings.seed},
        )
        self._triage = Triage(self._judge, self._send_counts, known, self._shrink_seconds, note)
        # A campaign of so many examples runs them all, so that its seed always gives the same.
        self._steering = Steering(seed) if info.is_black_box and not settings.examples else None
        # The counts not yet sent, the number of the first case after them, and the last send.
        self._tally, self._next, self._sent_at = Tally(), 0, 0.0
        self._at_once = 1
        send({"device": info.description, "has_bug_report": info.has_bug_report})

    def _cases(self, batch: range) -> Iterator[_Drawn]:
        for number in batch:
            if time.monotonic() > self._deadline:
                return
            if not (drawn := self._plan.draw(number)):
                continue
            if case := self._steering.steered(drawn[1]) if self._steering else drawn[1]:
                yield _Drawn(number, drawn[0], case)
            else:
                self._tally.avoided += 1

    def _verdicts(self, cases: Iterator[_Drawn]) -> Iterator[tuple[_Drawn, Verdict]]:
        following = next(cases, None)
        while current := following:
            self._child.start_judging(current.case)
            following = next(cases, None)  # Drawn while the child works.
            yield current, self._child.verdict()

    def _remote_verdicts(self, cases: Iterator[_Drawn]) -> Iterator[tuple[_Drawn, Verdict]]:
        following = list(itertools.islice(cases, self._at_once))
        while (current := following) and time.monotonic() < self._deadline:
            start = time.monotonic()
            with self._child.prefetching([x.case for x in current]):
                following = list(itertools.islice(cases, self._at_once))
            growth = min(_REMOTE_SECONDS / (time.monotonic() - start), 4)
            self._at_once = min(math.ceil(len(current) * growth), _REMOTE_CASES)
            for drawn in itertools.takewhile(lambda _: time.monotonic() < self._deadline, current):
                yield drawn, self._child.judge(drawn.case)

    def run(self, batch: range) -> None:
        """Run the cases of these numbers, unless the campaign ends first."""
        self._next, info = batch.start, self._child.info
        verdicts = (self._remote_verdicts if info.is_remote else self._verdicts)(self._cases(batch))
        try:
            while len(self._triage.kept) != self._settings.max_findings and (
                each := next(verdicts, None)
            ):
                drawn, verdict = each[0], self._confirmed(each[0].case, each[1])
                require_started(self._child, verdict)
                self._tally += verdict.tally.in_tier(*drawn.recipe.tier)
                self._next = drawn.number + batch.step
                if drawn.case.graph.placements and info.support and not verdict.shows_layouts:
                    self._tally.unseen_layouts += verdict.tally.graphs
                self._follow_up(drawn, verdict)
                if time.monotonic() - self._sent_at > _PROGRESS_SECONDS:
                    self._send_counts({})
        finally:
            self._send_counts({})

    def _follow_up(self, drawn: _Drawn, verdict: Verdict) -> None:
        failure, (_, recipe, case) = verdict.failure(drawn.case), drawn
        if self._child.info.is_black_box:
            old = failure and self._triage.black_box(failure)
            if self._steering:
                self._steering.note(
                    case, [x.op for x in old.case.graph.tensor_nodes[-1:]] if old else ()
                )
        elif failure:
            redraw = functools.partial(passes.redraw, drawer=self._plan.drawer, recipe=recipe)
            # Every case that Hypothesis could draw from a large one's recipe would be large too.
            self._triage.observed(failure, None if recipe.tier.large else redraw)

    def _send_counts(self, message: Message) -> None:
        """Send the counts with the resume point, so that no replacement worker repeats them."""
        tally, self._tally, self._sent_at = self._tally, Tally(), time.monotonic()
        self._send({"tally": tally.plain(), "next": self._next, **message})

    def _judge(self, case: Case) -> Verdict:
        return self._confirmed(case, self._child.judge(case))

    def _confirmed(self, case: Case, verdict: Verdict) -> Verdict:
        """A wrong result that the witness shares, or cannot judge, counts as a declined graph."""
        failure = verdict.failure(case)
        if failure and not failure.finding.is_fatal and self._child.info.witness:
            second = self._child.witness.judge(failure.case)
            if second.finding or not second.tally.graphs:
                return Verdict.declined("its witness misses the bounds too, or cannot run it")
        return verdict.held_to_claim()

    def _shrink_seconds(self) -> float:
        budget = self._settings.shrink_seconds
        return min(budget, self._deadline + budget - time.monotonic())

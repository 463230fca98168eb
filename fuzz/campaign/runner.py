"""A worker's job: draws the case of each number, has it judged, and reduces each new failure."""

import math
import sys
import time
from collections.abc import Iterator
from dataclasses import replace

from texeltwin.formats.case import Case, dumps
from texeltwin.fuzz.campaign.messages import Found, Message, Send
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.child_process.smoke_test import require_started
from texeltwin.fuzz.generate.cases import ALL_OPS
from texeltwin.fuzz.generate.plan import Plan
from texeltwin.fuzz.generate.seeded import Recipe
from texeltwin.fuzz.reduce import causes, passes
from texeltwin.fuzz.reduce.reducer import Reducer, same_cause, size
from texeltwin.fuzz.settings import Settings
from texeltwin.fuzz.verdicts.tally import Tally
from texeltwin.fuzz.verdicts.verdict import Failure, Verdict

_PROGRESS_SECONDS = 0.5
# Hypothesis gets this share of the time to shrink a finding.
_REDRAW_SHARE = 0.75


def case_numbers(settings: Settings) -> range:
    """The numbers of the cases in this campaign, or in this shard of it."""
    return range(settings.shard[0] - 1, settings.examples or sys.maxsize, settings.shard[1])


class Runner:
    """Runs batches of case numbers on one child process."""

    def __init__(self, settings: Settings, child: ChildProcess, send: Send) -> None:
        self._settings, self._child, self._send = settings, child, send
        ops, has_release = settings.ops or ALL_OPS, not child.info.is_black_box
        self._plan = Plan(settings.seed or 0, ops, settings.sizes, child.info.support, has_release)
        self._deadline = time.monotonic() + (settings.seconds or math.inf)
        self._reasons = {x.cause: x.reason for x in settings.known_on(child.info.description)}
        self._causes: set[str] = set()
        self._signatures: dict[causes.Signature, str] = {}
        # The counts not yet sent, the number of the first case after them, and the last send.
        self._tally, self._next, self._sent_at = Tally(), 0, 0.0
        send({"device": child.info.description, "has_bug_report": child.info.has_bug_report})

    def _cases(self, batch: range) -> Iterator[tuple[int, Recipe, Case]]:
        for number in batch:
            if time.monotonic() > self._deadline:
                return
            if drawn := self._plan.draw(number):
                yield number, *drawn

    def run(self, batch: range) -> None:
        """Run the cases of these numbers, unless the campaign ends first."""
        cases, self._next, child = self._cases(batch), batch.start, self._child
        try:
            current = next(cases, None)
            while current and len(self._causes) != self._settings.max_findings:
                number, recipe, case = current
                child.start_judging(case)
                current = next(cases, None)  # Drawn while the child works.
                verdict = self._confirmed(case, child.verdict())
                require_started(child, verdict)
                self._tally += verdict.tally.in_tier(*recipe.tier)
                self._next = number + batch.step
                if case.graph.placements and child.info.support and not verdict.shows_layouts:
                    self._tally.unseen_layouts += verdict.tally.graphs
                if (failure := verdict.failure(case)) and child.info.is_black_box:
                    self._reduce_black_box(failure)
                elif failure:
                    self._reduce_observed(failure, recipe)
                if time.monotonic() - self._sent_at > _PROGRESS_SECONDS:
                    self._send_counts({})
        finally:
            self._send_counts({})

    def _send_counts(self, message: Message) -> None:
        """Send the counts with the resume point, so that no replacement worker repeats them."""
        tally, self._tally, self._sent_at = self._tally, Tally(), time.monotonic()
        self._send({"tally": tally.plain(), "next": self._next, **message})

    def _send_failure(self, failure: Failure, intermittent: bool) -> None:
        case, finding, _ = failure
        device, seed = self._child.info.description, self._settings.seed
        data = dumps(replace(case, note={"found": str(finding), "device": device, "seed": seed}))
        found = Found(
            finding=finding.plain(), case=data, size=size(case), intermittent=intermittent
        )
        self._send({"found": found})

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

    def _count(self, cause: str, failure: Failure, intermittent: bool = False) -> bool:
        """Count a failure under this cause. Save it, and give True, if the cause is a new one."""
        if cause in self._reasons:
            self._send_counts({"known": {cause: 1}, "reasons": {cause: self._reasons[cause]}})
            return False
        if is_new := cause not in self._causes:
            self._causes.add(cause)
            self._send_failure(failure, intermittent)
        self._send_counts({"seen": {cause: 1}})
        return is_new

    def _shrink_seconds(self) -> float:
        budget = self._settings.shrink_seconds
        return min(budget, self._deadline + budget - time.monotonic())

    def _reduce_observed(self, failure: Failure, recipe: Recipe) -> None:
        """The finding names its cause, so the case is saved first, and again once it is small."""
        if not (self._count(failure.finding.cause, failure) and self._settings.shrink_seconds):
            return
        reducer = Reducer(failure, same_cause(self._judge))
        if repeats := reducer.repeats():
            seconds = self._shrink_seconds()
            deadline = time.monotonic() + seconds
            if not recipe.tier.large:  # Every case that Hypothesis could draw would be large too.
                passes.redraw(reducer, self._plan.drawer, recipe, _REDRAW_SHARE * seconds)
            passes.cut_to_blamed(reducer)
            # Hypothesis can stall on a size that only several changed draws would lower.
            passes.shorten_dims(reducer, deadline)
        self._send_failure(reducer.failure, intermittent=not repeats)

    def _counts_as_old(self, failure: Failure, signature: causes.Signature) -> bool:
        """Count the failure under an earlier cause, if one fits its signature."""
        cause = next((x for key, x in self._signatures.items() if key <= signature), None)
        if cause:
            self._count(cause, failure)
        return bool(cause)

    def _reduce_black_box(self, failure: Failure) -> None:
        """The cause is what is left once the case is reduced, so the case is saved last."""
        reducer = Reducer(causes.isolate(failure, self._judge), causes.same_symptom(self._judge))
        for signature in causes.signatures(reducer, self._signatures):
            if self._counts_as_old(reducer.failure, signature):
                return
        repeats = reducer.repeats()
        try:
            causes.shrink(reducer, self._shrink_seconds() if repeats else 0)
        finally:  # Ctrl-C must not lose the case.
            failure, signature = reducer.failure, causes.signature(reducer.failure)
            if not self._counts_as_old(failure, signature):
                self._count(failure.finding.cause, failure, intermittent=not repeats)
                if repeats:
                    self._signatures[signature] = failure.finding.cause

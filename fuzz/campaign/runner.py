"""A campaign's work: batches of numbered cases, each the same on whichever worker it runs."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from texeltwin.backends.registry import Target, executorch_runtime
from texeltwin.formats.case import Case, dumps
from texeltwin.fuzz.child_process.smoke_test import require_started
from texeltwin.fuzz.child_process.worker import TIMEOUT, Worker
from texeltwin.fuzz.gate.known import Known, known_on
from texeltwin.fuzz.generate.cases import ALL_OPS
from texeltwin.fuzz.generate.plan import Plan
from texeltwin.fuzz.generate.seeded import Recipe
from texeltwin.fuzz.reduce.candidates import Smallest, cut_tensors, size
from texeltwin.fuzz.reduce.causes import Signature, Suspect
from texeltwin.fuzz.verdicts.tally import Tally
from texeltwin.fuzz.verdicts.verdict import Verdict
from texeltwin.reference.layout import ceil_div

_BATCH_SIZE = 100
# Each is an item that every worker holds, and that is dealt out even after the time is up.
_MAX_BATCHES = 1000
_PROGRESS_SECONDS = 0.5
# Of the time to shrink a finding, Hypothesis gets this much.
_DRAWN_SHARE = 0.75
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
    # (I, N): only the I-th case of every N, counted from 1.
    shard: tuple[int, int] = (1, 1)
    known: tuple[Known, ...] = ()
    # Which tier of cases to draw: one of SIZES.
    sizes: str = "all"

    @property
    def numbers(self) -> range:
        """Those of its cases."""
        return range(self.shard[0] - 1, self.examples or sys.maxsize, self.shard[1])

    def batches(self, workers: int) -> list[range]:
        numbers = self.numbers
        if self.examples is None:  # There is no last case, so the workers take turns.
            return [numbers[i::workers] for i in range(workers)]
        length = max(_BATCH_SIZE, ceil_div(len(numbers), _MAX_BATCHES))
        length = min(length, ceil_div(len(numbers), workers))
        return [numbers[i : i + length] for i in range(0, len(numbers), length)]

    def plain(self) -> dict[str, Any]:
        fields = asdict(self)
        fields["target"]["shaders"] = self.target.shaders and str(self.target.shaders)
        return fields

    @staticmethod
    def from_plain(fields: dict[str, Any]) -> "Campaign":
        shaders = fields["target"]["shaders"]
        rich: dict[str, Any] = {
            "ops": tuple(fields["ops"]),
            "target": Target(**fields["target"] | {"shaders": shaders and Path(shaders)}),
            "shard": tuple(fields["shard"]),
            "known": tuple(Known(**x) for x in fields["known"]),
        }
        return Campaign(**fields | rich)


def is_black_box(target: Target) -> bool:
    """Our Vulkan twin names the guilty node itself."""
    return target.backend != "vulkan"


class Runner:
    """Runs batches on one worker."""

    def __init__(self, campaign: Campaign, worker: Worker, send: Send) -> None:
        # Otherwise Hypothesis leaves a folder of its own wherever this is run.
        os.environ.setdefault(
            "HYPOTHESIS_STORAGE_DIRECTORY", str(user_cache_path("texeltwin") / "hypothesis")
        )
        self._campaign, self._worker, self._send = campaign, worker, send
        has_release = not is_black_box(campaign.target)
        self._plan = Plan(campaign.seed, campaign.ops, campaign.sizes, worker.support, has_release)
        self._deadline = time.monotonic() + (campaign.seconds or float("inf"))
        known = known_on(campaign.known, campaign.target.backend, worker.description)
        self._reasons = {x.cause: x.reason for x in known}
        self._causes: set[str] = set()
        self._signatures: dict[Signature, str] = {}
        # What has yet to be told, and the number of the first case that it does not count.
        self._tally, self._next, self._told = Tally(), 0, 0.0
        send({"device": worker.description})

    def _cases(self, batch: range) -> Iterator[tuple[int, Recipe, Case]]:
        for number in batch:
            if time.monotonic() > self._deadline:
                return
            if drawn := self._plan.draw(number):
                yield number, *drawn

    def run(self, batch: range) -> None:
        """The cases of these numbers, unless the campaign ends first."""
        cases, self._next = self._cases(batch), batch.start
        try:
            current = next(cases, None)
            while current and len(self._causes) != self._campaign.max_findings:
                number, recipe, case = current
                self._worker.send(case)
                current = next(cases, None)  # Drawn while the child works.
                verdict = self._confirmed(case, self._worker.verdict())
                require_started(self._worker, verdict)
                self._tally += verdict.tally.in_tier(*recipe.tier)
                self._next = number + batch.step
                if case.graph.placements and self._worker.support and not verdict.shows_layouts:
                    self._tally.unseen_layouts += verdict.tally.graphs
                if verdict.finding and is_black_box(self._campaign.target):
                    self._found_in_black_box(Suspect(case, verdict, self._judge))
                elif verdict.finding:
                    self._found(recipe, case, verdict)
                if time.monotonic() - self._told > _PROGRESS_SECONDS:
                    self._tell()
        finally:
            self._tell()

    def _tell(self, **news: Any) -> None:
        """The counts go with `next`, so that a lost worker's heir counts no case twice."""
        tally, self._tally, self._told = self._tally, Tally(), time.monotonic()
        self._send({"tally": tally.plain(), "next": self._next, **news})

    def _judge(self, case: Case) -> Verdict:
        return self._confirmed(case, self._worker.judge(case))

    def _confirmed(self, case: Case, verdict: Verdict) -> Verdict:
        """A wrong result that the witness shares, or cannot judge, counts as a declined graph."""
        finding = verdict.finding
        if finding and not finding.is_fatal and executorch_runtime(self._campaign.target.backend):
            second = self._worker.witness.judge(verdict.added_case or case)
            if second.finding or not second.tally.graphs:
                return Verdict.declined("eager PyTorch misses the bounds too, or cannot run it")
        return verdict.held_to_claim()

    def _is_new(self, cause: str, case: Case, verdict: Verdict, intermittent: bool = False) -> bool:
        """Count a failure, and save the first of each cause."""
        if cause in self._reasons:
            self._tell(known={cause: 1}, reasons={cause: self._reasons[cause]})
            return False
        if new := cause not in self._causes:
            self._causes.add(cause)
            self._report(case, verdict, intermittent)
        self._tell(seen={cause: 1})
        return new

    def _shrink_seconds(self) -> float:
        budget = self._campaign.shrink_seconds
        return min(budget, self._deadline + budget - time.monotonic())

    def _found(self, recipe: Recipe, case: Case, verdict: Verdict) -> None:
        assert verdict.finding
        # It is saved first, since shrinking may be interrupted.
        case = verdict.added_case or case
        if self._is_new(verdict.finding.cause, case, verdict) and self._campaign.shrink_seconds:
            smallest = Smallest(case, verdict, self._judge)
            if smallest.still_fails(smallest.case):
                seconds = self._shrink_seconds()
                deadline = time.monotonic() + seconds
                if not recipe.tier.large:  # Every case that it could draw is large too.
                    self._plan.drawer.shrink(recipe, smallest.still_fails, _DRAWN_SHARE * seconds)
                smallest.cut_down()
                # Hypothesis can stall on a size that only several changed draws would lower.
                cut_tensors(smallest.case, smallest.still_fails, deadline)
            self._report(smallest.case, smallest.verdict, intermittent=not smallest.repeated)

    def _recognizes(self, suspect: Suspect, signature: Signature) -> str | None:
        cause = next((x for key, x in self._signatures.items() if key <= signature), None)
        if cause:
            self._is_new(cause, suspect.case, suspect.verdict)
        return cause

    def _found_in_black_box(self, suspect: Suspect) -> None:
        if any(self._recognizes(suspect, x) for x in suspect.signatures(self._signatures)):
            return
        repeats = suspect.repeats()
        try:
            suspect.shrink(self._shrink_seconds() * repeats)
        finally:  # The cause is known only now, and Ctrl-C must not lose the case.
            signature, cause = suspect.signature(), suspect.finding.cause
            if not self._recognizes(suspect, signature):
                self._is_new(cause, suspect.case, suspect.verdict, intermittent=not repeats)
                if repeats:
                    self._signatures[signature] = cause

    def _report(self, case: Case, verdict: Verdict, intermittent: bool) -> None:
        assert verdict.finding
        note = {
            "found": str(verdict.finding),
            "device": self._worker.description,
            "seed": self._campaign.seed,
        }
        self._send(
            {
                "finding": verdict.finding.plain(),
                "case": dumps(replace(case, note=note)),
                "size": size(case),
                "intermittent": intermittent,
            }
        )

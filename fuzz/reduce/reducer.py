"""Keeps the simplest form yet found of a failure, while passes offer it other cases."""

from collections.abc import Callable

import numpy as np

from texeltwin.formats.case import Case
from texeltwin.fuzz.verdicts.finding import Finding
from texeltwin.fuzz.verdicts.sharpness import ARBITRARY
from texeltwin.fuzz.verdicts.verdict import Failure, Judge

# Given a candidate and the failure so far: the failure to go on from, or None to reject it.
Predicate = Callable[[Case, Failure], Failure | None]


def size(case: Case) -> tuple[int, int, int]:
    """Smaller is simpler: by nodes, then steps, then elements."""
    arrays = [*case.graph.constants.values(), *(x for step in case.steps for x in step or ())]
    return len(case.graph.nodes), len(case.steps), sum(np.size(x) for x in arrays)


class Reducer:
    def __init__(self, failure: Failure, predicate: Predicate) -> None:
        self.failure, self._predicate = failure, predicate

    def offer(self, case: Case) -> bool:
        """Whether the predicate accepts this case."""
        accepted = self._predicate(case, self.failure)
        self.failure = accepted or self.failure
        return bool(accepted)

    def repeats(self) -> bool:
        return self.offer(self.failure.case)


def any_failure(judge: Judge) -> Predicate:
    return lambda case, _: judge(case).failure(case)


def keeps_error(new: Finding, old: Finding) -> bool:
    """Whether a reduced case is about as far off, so that it stands for the same failure."""
    is_large_enough = new.error is None or new.error >= min((old.error or 0) / 2, ARBITRARY)
    return is_large_enough and new.is_slight <= old.is_slight


def same_cause(judge: Judge) -> Predicate:
    """Accepts a case that fails for the same cause, and goes on from the smaller of the two."""

    def predicate(case: Case, old: Failure) -> Failure | None:
        new = judge(case).failure(case)
        if not new or new.finding.cause != old.finding.cause:
            return None
        if new.finding.is_slight > old.finding.is_slight:
            return None
        return min(new, old, key=lambda x: size(x.case))

    return predicate

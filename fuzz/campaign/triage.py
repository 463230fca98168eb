"""Reduces each failure until it names its cause, and decides which cases are worth keeping."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence

from texeltwin.formats.case import Case, dumps
from texeltwin.fuzz.campaign.messages import Found, Send
from texeltwin.fuzz.reduce import causes, passes
from texeltwin.fuzz.reduce.known import allows_error, has_cause
from texeltwin.fuzz.reduce.reducer import Reducer, same_cause, size
from texeltwin.fuzz.reduce.roots import root_of
from texeltwin.fuzz.settings import KnownFailure
from texeltwin.fuzz.verdicts.finding import Finding
from texeltwin.fuzz.verdicts.verdict import Failure, Judge

# Hypothesis gets this share of the time to shrink a finding.
_REDRAW_SHARE = 0.75
# How many different cases a finding keeps, and the share of the time that a later one gets.
_CASES_KEPT, _LATER_SHARE = 3, 0.125


def _form(case: Case) -> Hashable:
    """A key that is equal for cases which would tell a reader the same."""
    metas = case.graph.bounds
    return tuple(
        (x.op, metas[x.output].dtype, len(metas[x.output].shape)) for x in case.graph.tensor_nodes
    )


class Triage:
    def __init__(
        self,
        judge: Judge,
        send: Send,
        known: Sequence[KnownFailure],
        seconds: Callable[[], float],
        note: Mapping[str, object],
    ) -> None:
        """`seconds` gives the time that one finding may now take to shrink."""
        self._judge, self._send, self._known, self._seconds = judge, send, known, seconds
        self._note = note
        # By `root_of`: the cause and the form of each case that has been kept.
        self.kept: dict[Hashable, list[tuple[str, Hashable]]] = {}
        # By the cause that a failure had before it was shrunk: the finding that it came to.
        self._shrunk_to: dict[str, Finding] = {}

    def _is_known(self, finding: Finding, sized: Finding) -> bool:
        """Count the finding if a known failure excuses it, with the error that `sized` has."""
        entries = (x for x in self._known if has_cause(x, finding) and allows_error(x, sized))
        if entry := next(entries, None):
            cause = str(entry.cause)
            self._send({"known": {cause: 1}, "reasons": {cause: entry.reason}})
        return bool(entry)

    def _save(self, failure: Failure, intermittent: bool = False, slot: int = 0) -> None:
        found = Found(
            finding=failure.finding.plain(),
            case=dumps(failure.noted(**self._note)),
            size=size(failure.case),
            intermittent=intermittent,
            slot=slot,
        )
        self._send({"found": found})

    def observed(self, failure: Failure, redraw: Callable[[Reducer, float], None] | None) -> None:
        """The finding names its cause, so the case is saved first, and again once it is small."""
        finding = failure.finding
        if self._is_known(finding, finding):
            return
        kept = self.kept.setdefault(root_of(finding), [])
        # A grave error takes the place of a slight one.
        if is_new := not {(finding.cause, False), (finding.cause, finding.is_slight)} & {*kept}:
            kept.append((finding.cause, finding.is_slight))
            self._save(failure)
        self._send({"seen": {finding.cause: 1}})
        if not is_new or (seconds := self._seconds()) <= 0:
            return
        reducer, deadline = Reducer(failure, same_cause(self._judge)), time.monotonic() + seconds
        if repeats := reducer.repeats():
            if redraw:
                redraw(reducer, _REDRAW_SHARE * seconds)
            passes.cut_to_blamed(reducer)
            # Hypothesis can stall on a size that only several changed draws would lower.
            passes.shorten_dims(reducer, deadline)
            passes.make_ordinary(reducer)
        self._save(reducer.failure, intermittent=not repeats)

    def _is_wanted(self, finding: Finding, case: Case) -> bool:
        """Whether the case is the first of its cause, or is one of a few that differ."""
        kept = self.kept.get(root_of(finding), [])
        if not (finding.is_named_by_message or any(cause == finding.cause for cause, _ in kept)):
            return True
        return len(kept) < _CASES_KEPT and (finding.cause, _form(case)) not in kept

    def _count(self, finding: Finding) -> None:
        """Count it under its own cause or, if that kept no case, under the first of its root."""
        kept = [cause for cause, _ in self.kept[root_of(finding)]]
        self._send({"seen": {finding.cause if finding.cause in kept else kept[0]: 1}})

    def _is_old(self, failure: Failure) -> bool:
        """Count the failure, if all that it would show is known or has been kept."""
        finding = self._shrunk_to.get(failure.finding.cause, failure.finding)
        if self._is_known(finding, failure.finding):
            return True
        if is_old := not self._is_wanted(finding, failure.case):
            self._count(finding)
        return is_old

    def black_box(self, failure: Failure) -> Failure | None:
        """Reduce the failure, and save what is left. It is given back if its cause is old."""
        reducer, repeats = Reducer(failure, causes.same_symptom(self._judge)), True
        try:
            reducer.failure = causes.isolate(failure, self._judge)
            if not reducer.failure.finding.is_named_by_message:
                causes.make_plain(reducer)
            if self._is_old(reducer.failure):
                return reducer.failure
            before = reducer.failure.finding
            is_later = before.cause in self._shrunk_to
            if before.is_named_by_message:
                causes.make_plain(reducer)
            if repeats := reducer.repeats():
                causes.shrink(reducer, self._seconds() * (_LATER_SHARE if is_later else 1))
                self._shrunk_to[before.cause] = reducer.failure.finding
        except BaseException:  # Neither Ctrl-C nor a dropped link may lose the case.
            self._keep(reducer.failure, intermittent=False)
            raise
        return None if self._keep(reducer.failure, intermittent=not repeats) else reducer.failure

    def _keep(self, failure: Failure, intermittent: bool) -> bool:
        """Save the failure, and give True, unless it is old."""
        finding = failure.finding
        if self._is_known(finding, finding):
            return False
        if is_wanted := self._is_wanted(finding, failure.case):
            kept = self.kept.setdefault(root_of(finding), [])
            self._save(failure, intermittent, sum(cause == finding.cause for cause, _ in kept))
            kept.append((finding.cause, _form(failure.case)))
        self._count(finding)
        return is_wanted

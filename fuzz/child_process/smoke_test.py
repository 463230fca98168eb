"""Tells a backend that cannot run anything from one that has faults."""

import functools
import itertools
from collections.abc import Iterator

from texeltwin.backends.support import Support
from texeltwin.formats.case import Case
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.generate.cases import draw_case
from texeltwin.fuzz.generate.seeded import ENTROPY_BYTES, CaseDrawer, Recipe
from texeltwin.fuzz.verdicts.finding import Kind
from texeltwin.fuzz.verdicts.verdict import Verdict
from texeltwin.reference.errors import DeviceError

# A backend whose ops all fail, but are fewer than this, may just have a fault in each.
_OPS_TRIED = 3


def _simplest(support: Support) -> Iterator[Case]:
    """A case of each op, in which every draw is at its simplest."""
    for op in support.usable(support.ops):
        drawer = CaseDrawer([op], functools.partial(draw_case, support=support))
        if case := drawer.draw(Recipe(bytes(ENTROPY_BYTES), None)):
            yield case


def _is_failure_to_run(verdict: Verdict) -> bool:
    return bool(
        verdict.finding and (verdict.finding.is_fatal or verdict.finding.kind == Kind.RAISED)
    )


def require_started(child: ChildProcess, verdict: Verdict) -> None:
    """If someone else's backend has only failed so far, raise if it fails on everything."""
    if child.has_worked or not child.info.support or not _is_failure_to_run(verdict):
        return
    tried = map(child.judge, itertools.islice(_simplest(child.info.support), _OPS_TRIED))
    findings = [x.finding for x in itertools.takewhile(_is_failure_to_run, tried) if x.finding]
    if len(findings) == _OPS_TRIED and len({x.symptom for x in findings}) == 1:
        problem = f"{findings[0].kind}: {findings[0].message}"
        raise DeviceError(f"the backend cannot run even the simplest graph. It {problem}")
    child.has_worked = True

"""Tells a backend that cannot run anything from one that has faults."""

import contextlib
import functools
import itertools
from collections.abc import Iterator

from texeltwin.backends.support import Support
from texeltwin.formats.case import Case
from texeltwin.fuzz.drawing import ENTROPY_BYTES, Drawer, Recipe
from texeltwin.fuzz.strategies import draw_case
from texeltwin.fuzz.worker import Worker

# A backend whose ops all fail, but are fewer than this, may just have a fault in each.
_OPS_TRIED = 3


def _simplest(support: Support) -> Iterator[Case]:
    """A case of each op, in which every draw is at its simplest."""
    for op in support.usable(support.ops):
        drawer = Drawer([op], functools.partial(draw_case, support=support))
        with contextlib.suppress(IndexError):  # The backend does not accept that one.
            yield drawer.draw(Recipe(bytes(ENTROPY_BYTES), None))


def why_not_started(worker: Worker) -> str:
    """How it fails, if it fails in one way on the simplest graphs of several ops."""
    cases = itertools.islice(_simplest(worker.support or Support()), _OPS_TRIED)
    findings = []
    for case in cases:
        finding = worker.judge(case).finding
        if not finding or not (finding.is_fatal or finding.kind == "raised"):
            return ""
        findings.append(finding)
    if len(findings) < _OPS_TRIED or len({x.symptom for x in findings}) > 1:
        return ""
    return f"{findings[0].kind}: {findings[0].message}"

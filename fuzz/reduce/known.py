"""Decides whether a known failure excuses a finding: only one of its own kind and size."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from texeltwin.formats.case import Case, load_case
from texeltwin.fuzz.generate.draft import FAMILIES
from texeltwin.fuzz.reduce.causes import kernel_class
from texeltwin.fuzz.settings import KnownFailure
from texeltwin.fuzz.verdicts.finding import Finding
from texeltwin.fuzz.verdicts.sharpness import ARBITRARY, error_size, slight_error
from texeltwin.reference.errors import MALFORMED, Error
from texeltwin.reference.estimate import Estimate

# One fault is off by more on some data than on other data.
_LEEWAY = 16


def _noted_error(case: Case) -> float | None:
    """The size of the error that the case was saved with, if its note tells."""
    if "error" in case.note:
        return float(case.note["error"])
    # An older note has only the first wrong element, which may not be the worst.
    numbers = re.search(
        r"got (\S+), expected (\S+)", str(case.note.get("found") or case.note.get("finding"))
    )
    if not numbers:
        return None
    got, expected = np.float64(numbers[1]), Estimate(np.array(float(numbers[2])), np.array(0.0))
    error = error_size(np.array(got), expected, case.graph)
    return slight_error(case.graph) / _LEEWAY if error <= slight_error(case.graph) else None


def completed(entry: KnownFailure) -> KnownFailure:
    """The entry with its case's kernel and, if it gives no error, the one that the case had."""
    with contextlib.suppress(Error, *MALFORMED):  # Replaying it will say what is wrong with it.
        case = load_case(Path(entry.case))
        graph, words = case.graph, (entry.cause or "").split()
        kernels = [kernel_class(x, graph) for x in graph.tensor_nodes if x.op in words]
        error = _noted_error(case) if entry.error is None else entry.error
        return replace(entry, kernel=kernels[-1] if kernels else None, error=error)
    return entry


def has_cause(entry: KnownFailure, finding: Finding) -> bool:
    """Whether the entry names the finding's cause. It need not name the kernel or the size."""
    if finding.is_named_by_message and finding.op in FAMILIES:
        relatives = (op for op, family in FAMILIES.items() if family == FAMILIES[finding.op])
        return entry.cause in {replace(finding, op=op).cause for op in relatives}
    is_same_kernel = bool(finding.shader) or entry.kernel in (None, finding.kernel)
    return entry.cause == finding.cause or (entry.cause == finding.broad_cause and is_same_kernel)


def allows_error(entry: KnownFailure, finding: Finding) -> bool:
    if entry.error is None or finding.error is None or entry.error >= ARBITRARY:
        return True
    return finding.error <= _LEEWAY * entry.error

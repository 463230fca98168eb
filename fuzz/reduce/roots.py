"""Merges the causes that one mistake is likely to explain. Each keeps its name and its case."""

import math
import re
from collections.abc import Hashable, Iterable

from texeltwin.fuzz.generate.draft import FAMILIES, VARIANT_OF
from texeltwin.fuzz.verdicts.finding import Finding
from texeltwin.fuzz.verdicts.ordinary import Data

# With or without one of these, a runtime runs other code.
_OTHER_CODE = frozenset(("integers", "resizing", "a second run", "a strided input"))
_SOURCE_LINE = re.compile(r"\w+\.(?:c|cc|cpp|h|hpp|mm|py|rs):\d+")
# The first integer that fp32 cannot hold, and what C++ mostly casts one that is too large to.
_INEXACT, _OUT_OF_RANGE = 2**24 + 1, -(2**31)


def _went_through_fp32(finding: Finding) -> bool:
    got, expected = finding.got or 0, finding.expected or 0
    if not {"integers", "large values"} <= {*finding.traits} or abs(expected) < _INEXACT:
        return False
    return got == _OUT_OF_RANGE or math.isclose(got, expected, rel_tol=2**-20)


def _op(finding: Finding) -> str:
    return VARIANT_OF.get(finding.op, finding.op)


def root_of(finding: Finding) -> Hashable:
    """A key that is equal for findings whose own facts show that they have one root."""
    if finding.is_named_by_message:
        line = _SOURCE_LINE.search(finding.message)
        return line[0] if line else finding.symptom, FAMILIES.get(finding.op)
    if finding.shader or finding.got is None or finding.expected is None or not finding.op:
        return finding.cause
    if "NaN" in finding.traits and math.isnan(finding.expected):
        return "NaN is dropped"
    if _went_through_fp32(finding):
        return "integers go through fp32"
    if finding.data == Data.NOT_FINITE and {"NaN", "infinity"} & {*finding.traits}:
        return _op(finding), "NaN" in finding.traits, _OTHER_CODE & {*finding.traits}
    return finding.cause


def _kernel(x: Finding) -> Hashable:
    is_finite = x.data != Data.NOT_FINITE
    return x.symptom, _op(x), x.kernel, x.is_slight, is_finite, _OTHER_CODE & {*x.traits}


def roots(findings: Iterable[Finding]) -> dict[str, Hashable]:
    """By cause. One takes the root of another on the same kernel that needs no other trait."""
    found: dict[str, Hashable] = {}
    plainer: dict[Hashable, list[Finding]] = {}
    for finding in sorted(findings, key=lambda x: (len(x.traits), x.cause)):
        root = root_of(finding)
        if root == finding.cause and not finding.shader:
            others = plainer.setdefault(_kernel(finding), [])
            explaining = (found[x.cause] for x in others if {*x.traits} <= {*finding.traits})
            root = next(explaining, root)
            others.append(finding)
        found.setdefault(finding.cause, root)
    return found

"""Merges the causes that one mistake is likely to explain. Each keeps its name and its case."""

import math
import re
from collections.abc import Hashable, Iterable

from texeltwin.fuzz.generate.draft import FAMILIES, VARIANT_OF
from texeltwin.fuzz.reduce.causes import EARLIER
from texeltwin.fuzz.verdicts.finding import Finding
from texeltwin.fuzz.verdicts.ordinary import Data

# With or without one of these, a runtime runs other code.
_OTHER_CODE = frozenset(("integers", "resizing", "a second run", "a strided input"))
_SOURCE_LINE = re.compile(r"(\w+\.(?:c|cc|cpp|h|hpp|mm|py|rs)):(\d+)(.{0,200})")
# The very same message from this many families of ops is not about any op.
_MANY_FAMILIES = 3
# The first integer that fp32 cannot hold, and what C++ mostly casts one that is too large to.
_INEXACT, _OUT_OF_RANGE = 2**24 + 1, -(2**31)


def _went_through_fp32(finding: Finding) -> bool:
    got, expected = finding.got or 0, finding.expected or 0
    is_rounded = abs(expected) >= _INEXACT and math.isclose(got, expected, rel_tol=2**-20)
    return {"integers", "large values"} <= {*finding.traits} and (
        is_rounded or got == _OUT_OF_RANGE
    )


def _op(finding: Finding) -> str:
    return VARIANT_OF.get(finding.op, finding.op)


def _source(finding: Finding) -> tuple[str, str, str]:
    """The source file and line that a message names, and its words after them."""
    found = _SOURCE_LINE.search(finding.message)
    return (found[1], found[2], found[3]) if found else ("", "", finding.symptom)


def root_of(finding: Finding) -> Hashable:
    """A key that is equal for findings whose own facts show that they have one root."""
    traits = {*finding.traits}
    if finding.is_named_by_message:
        file, line, words = _source(finding)
        return file, line or words, FAMILIES.get(finding.op)
    if finding.shader or not finding.op or finding.is_fatal:
        return finding.cause
    earlier = tuple(x for x in finding.traits if x.startswith(EARLIER))
    if ("NaN" in traits or earlier) and math.isnan(finding.expected or 0):
        return "NaN is dropped"
    if _went_through_fp32(finding):
        return "integers go through fp32"
    if "resizing" in traits:  # What is left from another size makes the other traits come and go.
        return "resizing", _op(finding), finding.kernel, finding.is_slight
    if finding.data == Data.NOT_FINITE and {"NaN", "infinity"} & traits:
        return _op(finding), "NaN" in traits, _OTHER_CODE & traits
    if earlier:
        return finding.symptom, _op(finding), earlier, finding.is_slight
    return finding.cause


def _code(x: Finding) -> Hashable:
    """A key for the part of a runtime that fails."""
    if x.is_named_by_message:
        return x.kind, _source(x)[0], FAMILIES.get(x.op)
    is_finite = x.data != Data.NOT_FINITE
    return x.symptom, _op(x), x.kernel, x.is_slight, is_finite, _OTHER_CODE & {*x.traits}


def _explains(plainer: Finding, other: Finding) -> bool:
    """Of two findings in one part of a runtime, whether the first one's fault would do for both."""
    if not other.is_named_by_message:
        return not other.shader and {*plainer.traits} <= {*other.traits}
    (file, _, ours), (_, _, theirs) = _source(plainer), _source(other)
    # Checks that mirror each other, as for a weight and a bias, differ in one word.
    return bool(file) and len({*ours.split()} ^ {*theirs.split()}) <= 2


def roots(findings: Iterable[Finding]) -> dict[str, Hashable]:
    """By cause: a key that is equal for those which are shown as one finding."""
    ordered = sorted(findings, key=lambda x: (len(x.traits), x.cause))
    families: dict[Hashable, set[str | None]] = {}
    for x in (x for x in ordered if x.is_named_by_message):
        families.setdefault(_source(x), set()).add(FAMILIES.get(x.op))
    joined: dict[Hashable, Hashable] = {}
    plainer: dict[Hashable, list[Finding]] = {}
    for x in ordered:
        others = plainer.setdefault(_code(x), [])
        own, source = root_of(x), _source(x)
        root = next((joined[root_of(y)] for y in others if _explains(y, x)), own)
        is_general = len(families.get(source, ())) >= _MANY_FAMILIES
        joined.setdefault(own, source if is_general else root)
        others.append(x)
    return {x.cause: joined[root_of(x)] for x in ordered}

"""A fault that the judge has found."""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from typing import Any

from texeltwin.fuzz.verdicts.error_map import ErrorMap
from texeltwin.fuzz.verdicts.ordinary import Data
from texeltwin.reference.dtypes import Array
from texeltwin.reference.estimate import Estimate

# In place of an op, for a fault that shows in one of the graph's outputs and in no node.
OUTPUT = "output"
_NUMBERS = ("got", "expected", "bound", "error")


class Kind(StrEnum):
    """docs/fuzzing.md says what each means. The texts are part of users' known failures."""

    WRONG_VALUE = "wrong value"
    WRONG_SHAPE = "wrong shape"
    WRONG_LAYOUT = "wrong layout"
    PLACEMENT_IGNORED = "placement ignored"
    STRAY_WRITE = "stray write"
    STRAY_READ = "stray read"
    OVERRUN = "overrun"
    RACE = "race"
    MISSING_BARRIER = "missing barrier"
    OVER_LIMIT = "over limit"
    ALIASING = "aliasing"
    DECLINED = "declined"
    RAISED = "raised"
    VALIDATION = "validation"
    CRASHED = "crashed"
    HUNG = "hung"
    DEVICE_LOST = "device lost"
    DEVICE_FAULT = "device fault"
    OVERFLOW = "overflow"
    LOST_ACCURACY = "lost accuracy"
    WRONG_EXPORT = "wrong export"


class Rank(StrEnum):
    """How much a finding matters to a runtime's users, the most first."""

    ORDINARY = "wrong on ordinary data"
    CRASH = "crashes"
    REFUSAL = "fails to load or run"
    EXTREME = "wrong at extreme magnitudes"
    NOT_FINITE = "wrong with NaN or infinity"
    PRECISION = "imprecise"

    @property
    def order(self) -> int:
        return list(Rank).index(self)


@dataclass(frozen=True)
class Finding:
    kind: Kind
    message: str
    op: str = ""
    shader: str = ""
    # The name of the wrong value in the graph, and its place in the source model.
    value: str = ""
    origin: str = ""
    # The outputs of the nodes that are to blame. Fused nodes are blamed together.
    covers: tuple[str, ...] = ()
    # Which of the case's steps failed.
    step: int = 0
    # The first wrong element: its index, and its texel (x, y, z) and lane or its buffer offset.
    index: tuple[int, ...] | None = None
    texel: tuple[int, ...] | None = None
    lane: int | None = None
    offset: int | None = None
    got: float | None = None
    expected: float | None = None
    bound: float | None = None
    # How far off the worst element is, as a share of its scale, and whether rounding in a narrower
    # type could do that.
    error: float | None = None
    is_slight: bool = False
    data: str = Data.ORDINARY
    # For a black box: the unusual properties without which the case does not fail, and which of the
    # kernels that runtimes have for its op it would run on.
    traits: tuple[str, ...] = ()
    kernel: str = ""
    remark: str = ""

    @property
    def is_named_by_message(self) -> bool:
        """Whether the message says more about the cause than the case's data can."""
        return self.kind in (Kind.RAISED, Kind.VALIDATION, Kind.DECLINED, Kind.ALIASING)

    @property
    def is_fatal(self) -> bool:
        """Whether this is a fault whatever the right answer may be."""
        return self.kind in (Kind.CRASHED, Kind.HUNG, Kind.DEVICE_LOST)

    @property
    def rank(self) -> Rank:
        if self.is_fatal:
            return Rank.CRASH
        if self.kind in (Kind.RAISED, Kind.DECLINED):
            return Rank.REFUSAL
        if self.is_slight or self.kind == Kind.LOST_ACCURACY:
            return Rank.PRECISION
        if self.kind != Kind.WRONG_VALUE or self.data == Data.ORDINARY:
            return Rank.ORDINARY
        return Rank.EXTREME if self.data == Data.EXTREME else Rank.NOT_FINITE

    @property
    def symptom(self) -> str:
        """How the backend failed, without the op."""
        if not self.is_named_by_message:
            return self.kind
        # Numbers and names such as t3 vary with the case. So may the rest of a driver's message.
        start = " ".join(self.message.split()[: 40 if self.op else 8])
        words = re.sub(r", line \d+:", ":", start).split()
        return f"{self.kind}: {' '.join(x for x in words if not any(map(str.isdigit, x)))}"

    @property
    def _with_traits(self) -> str:
        return f"with {', '.join(self.traits)}" if self.traits else ""

    @property
    def _details(self) -> str:
        details = [self.kernel, "slightly off" if self.is_slight and not self.shader else ""]
        return f"({', '.join(filter(None, details))})" if any(details) else ""

    @property
    def cause(self) -> str:
        """Findings that agree in this are taken to have one cause."""
        return f"{self.broad_cause} {self._details}".rstrip()

    @property
    def broad_cause(self) -> str:
        """The cause without the kernel or the size of the error."""
        # Whether a node needs a copy or a prepack depends on its layout, so those come last.
        files = [word for word in self.shader.split() if word.endswith(".comp")]
        main = [x for x in files if x not in ("copy.comp", "conv_prepack.comp")] or files
        return " ".join(filter(None, (self.symptom, self.op, *main[-1:], self._with_traits)))

    def __str__(self) -> str:
        shader = self.shader and f"in {self.shader}"
        where = " ".join(
            filter(
                None, (self.op, self.origin or self.value, shader, self._with_traits, self._details)
            )
        )
        lines = [f"{self.kind}: {where}" if where else self.kind, self.message]
        places = {
            "index": self.index,
            "texel": self.texel,
            "lane": self.lane,
            "offset": self.offset,
        }
        if known := [f"{name} {x}" for name, x in places.items() if x is not None]:
            numbers = f": got {self.got}, expected {self.expected}" if self.got is not None else ""
            lines.append(
                f"step {self.step}, {', '.join(known)}{numbers}"
                + (f" ± {self.bound:.3g}" if self.bound else "")
            )
        return "\n  ".join([*lines, self.remark] if self.remark else lines)

    def plain(self) -> dict[str, Any]:
        return asdict(self) | {
            "kind": str(self.kind),
            "data": str(self.data),
            "cause": self.cause,
            "rank": str(self.rank),
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Finding":
        given = ((x.name, plain[x.name]) for x in fields(cls) if x.name in plain)
        values: dict[str, Any] = {k: tuple(x) if isinstance(x, list) else x for k, x in given}
        values["kind"] = Kind(values["kind"])
        # JSON has NaN and infinity only as text.
        values |= {k: float(values[k]) for k in _NUMBERS if isinstance(values.get(k), str)}
        return cls(**values)


def place_of(position: tuple[int, ...]) -> dict[str, Any]:
    """A Finding's fields for a position in a buffer or a texture."""
    if len(position) == 1:
        return {"offset": position[0]}
    return {"texel": position[:3], "lane": position[3]}


class FoundError(Exception):
    """Ends the judging of a case at its first fault. `error_map` shows where a tensor is wrong."""

    def __init__(
        self,
        finding: Finding,
        error_map: Callable[[], ErrorMap] | None = None,
        compared: tuple[Array, Estimate] | None = None,
    ) -> None:
        self.finding, self.error_map, self.compared = finding, error_map, compared

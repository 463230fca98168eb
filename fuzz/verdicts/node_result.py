"""One row of a model's report."""

from dataclasses import dataclass, replace

from texeltwin.fuzz.verdicts.sharpness import Score
from texeltwin.reference.dtypes import Shape


@dataclass(frozen=True)
class NodeResult:
    """How one result compared with the reference, given the inputs that the device had."""

    value: str
    # Several, if they were fused.
    ops: tuple[str, ...]
    origin: str
    shape: Shape
    dtype: str
    wrong: bool
    # The layout and shaders are known only if the backend can be observed.
    layout: str = ""
    shaders: tuple[str, ...] = ()
    error: float | None = None
    # The largest share of its bound that any element's error takes. Over 1 is a fault.
    share: float | None = None
    # The shares of its elements with a weak bound and with none, over all the runs.
    weak: float = 0
    unjudged: float = 0
    # Whether the bounds were narrow enough for a pass to mean that the result is right.
    judged: bool = True

    @property
    def ok(self) -> bool:
        return self.judged and not self.wrong

    @property
    def mark(self) -> str:
        return "WRONG" if self.wrong else "ok" if self.judged else "UNJUDGED"

    def scored(self, score: Score) -> "NodeResult":
        weak, unjudged = (x / max(score.elements, 1) for x in (score.weak, score.unjudged))
        return replace(self, weak=weak, unjudged=unjudged, judged=score.is_judged)

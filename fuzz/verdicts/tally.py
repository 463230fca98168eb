"""Counts of what was checked, and of what that reached."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self


@dataclass
class Coverage:
    """How often each of these ran."""

    # An op, its dtype, and the storage and packed dim that its result was seen to have.
    combinations: Counter[tuple[str, str, str, int]] = field(default_factory=Counter)
    # An op whose result was not seen in memory: it was fused, or the backend is a black box.
    ops: Counter[str] = field(default_factory=Counter)
    shaders: Counter[str] = field(default_factory=Counter)
    prepacks: Counter[str] = field(default_factory=Counter)
    resizes: Counter[str] = field(default_factory=Counter)

    def update(self, other: "Coverage") -> None:
        for name, counts in vars(other).items():
            getattr(self, name).update(counts)

    def _by_prefix(self) -> dict[str, Counter[str]]:
        counters = (self.ops, self.shaders, self.prepacks, self.resizes)
        return dict(zip(("op", "shader", "prepack", "resize"), counters))

    def plain(self) -> dict[str, int]:
        """The counts for JSON, under keys such as "shader copy.comp" and "op neg"."""
        named = {f"{k} {x}": n for k, own in self._by_prefix().items() for x, n in own.items()}
        named |= {"op {} {} {} {}".format(*x): n for x, n in self.combinations.items()}
        return dict(sorted(named.items()))

    @classmethod
    def from_plain(cls, plain: Mapping[str, int]) -> Self:
        coverage = cls()
        for key, count in plain.items():
            match key.split(" "):
                case ["op", op, dtype, storage, packed_dim]:
                    coverage.combinations[op, dtype, storage, int(packed_dim)] = count
                case [prefix, *words] if prefix in coverage._by_prefix():
                    coverage._by_prefix()[prefix][" ".join(words)] = count
        return coverage


@dataclass
class Tally:
    graphs: int = 0
    nodes: int = 0
    executions: int = 0
    # How many of the graphs were large, and how many were release builds. Some are both.
    large: int = 0
    release: int = 0
    # Graphs that the backend declined, in all and by reason. They are not among `graphs`.
    unsupported: int = 0
    declined: Counter[str] = field(default_factory=Counter)
    # Faults of the device that the backend worked around, each with its number of graphs.
    device_faults: Counter[str] = field(default_factory=Counter)
    # Graphs that were drawn and left out, since they were likely to fail for a cause already found.
    avoided: int = 0
    # Graphs with layouts that a black box claimed to follow, and did not show.
    unseen_layouts: int = 0
    # Runs on data that has no true result, such as an index out of range.
    invalid_runs: int = 0
    # Further runs of long sums, on data with narrow bounds.
    probes: int = 0
    # Elements of uploads and prepacked weights, which are compared bit for bit.
    stored: int = 0
    # Elements of results: all of them, those with no bound, and those with a weak one.
    elements: int = 0
    unjudged: int = 0
    weak: int = 0
    coverage: Coverage = field(default_factory=Coverage)
    release_coverage: Coverage = field(default_factory=Coverage)
    # By op, the largest share of its bound that the error of any accepted element took.
    bound_used: dict[str, float] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        """Whether there were results, and every element had a weak bound or none."""
        return self.weak + self.unjudged == self.elements > 0

    @property
    def element_counts(self) -> dict[str, int]:
        return {"elements": self.elements, "weak": self.weak, "unjudged": self.unjudged}

    @property
    def summary(self) -> str:
        """A line to show beside any verdict, which says how much a pass is worth."""
        weak, unjudged = (x / max(self.elements, 1) for x in (self.weak, self.unjudged))
        return (
            f"{self.elements} elements compared, {weak:.2%} weakly judged, {unjudged:.2%} unjudged"
        )

    @property
    def device_notes(self) -> list[str]:
        return [f"The device has a fault: {fault}" for fault in sorted(self.device_faults)]

    def in_tier(self, large: bool, release: bool) -> "Tally":
        """One case's tally, counted under its tier. A release build's coverage is kept apart."""
        counted = replace(self, large=self.graphs * large, release=self.graphs * release)
        if release:
            counted.coverage, counted.release_coverage = Coverage(), self.coverage
        return counted

    def note_share(self, op: str, share: float) -> None:
        self.bound_used[op] = max(share, self.bound_used.get(op, 0.0))

    def __iadd__(self, other: "Tally") -> Self:
        for name, x in vars(other).items():
            if isinstance(x, Counter | Coverage):
                getattr(self, name).update(x)
            elif name != "bound_used":
                setattr(self, name, getattr(self, name) + x)
        for op, share in other.bound_used.items():
            self.note_share(op, share)
        return self

    @classmethod
    def total(cls, tallies: Iterable[Self]) -> Self:
        return functools.reduce(cls.__iadd__, tallies, cls())

    def plain(self) -> dict[str, Any]:
        plain = dict(vars(self))
        plain |= {k: dict(sorted(x.items())) for k, x in plain.items() if isinstance(x, Counter)}
        return plain | {k: x.plain() for k, x in plain.items() if isinstance(x, Coverage)}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Self:
        typed: dict[str, Any] = {k: Counter(plain.get(k)) for k in ("declined", "device_faults")}
        for name in ("coverage", "release_coverage"):
            typed[name] = Coverage.from_plain(plain.get(name, {}))
        return cls(**{**plain, **typed})

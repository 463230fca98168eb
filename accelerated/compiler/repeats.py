"""Lowers a block that a model repeats only once for each new shape.

Chains of nodes with the same ops, attributes and operand strides give the same dispatches, on other
memory. The first such chain is the leader, and the rest are its followers. One full pass finds
them. At any other shape only the leaders are lowered, provided that they use the same memory as
before, and that the operands which were alike by chance still are.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from texeltwin.accelerated.compiler.memory_plan import Stored
from texeltwin.accelerated.kernels.dispatch import Dispatch
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.vulkan.memory import Image, Resource
from texeltwin.reference.graph import Graph, Node

# By a chain's result: a number that alike chains share, and the non-constant values that it reads.
Forms = Mapping[str, tuple[int, Sequence[str]]]


class OutdatedError(Exception):
    """Some follower may differ from its leader at this shape."""


class Lowered(NamedTuple):
    result: Tensor
    stored: Stored | None
    dispatches: list[Dispatch]


# Gives a value at the present shape: its Tensor if it has one, or else its Meta or integer.
Known = Callable[[str], Any]
Pass = Callable[[str, Callable[[], Lowered], Known], Lowered]


class _Footprint(NamedTuple):
    """The memory of a chain's result, and of each of its dispatches."""

    result: Resource | None
    dispatches: list[tuple[Resource | None, ...]]
    can_fail: bool

    @property
    def resources(self) -> list[Resource | None]:
        return [self.result, *(x for resources in self.dispatches for x in resources)]


class _Follower(NamedTuple):
    leader: str
    footprint: _Footprint
    # Pairs of its operands and the leader's that must be compared again at each shape.
    to_compare: set[tuple[str, str]]


def forms_of(
    graph: Graph, chains: Iterable[Sequence[Node]], placement: Callable[[str], Hashable]
) -> Forms:
    """Find the chains whose ops, attributes and placement are the same as another's."""
    alike = defaultdict(list)
    for chain in chains:
        made, needs = [x.output for x in chain], [x for node in chain for x in node.needs]
        placed_as = (placement(made[-1]), made[-1] in graph.placements)
        shared = tuple(map({x: i for i, x in enumerate(needs + made)}.get, needs))
        fixed = tuple([x in graph.constants and graph.bounds[x] for x in needs])
        varying = [x for x in needs if x not in made and x not in graph.constants]
        alike[tuple([x.form for x in chain]), placed_as, shared, fixed].append((made[-1], varying))
    groups = (group for group in alike.values() if len(group) > 1)
    return {name: (form, needs) for form, group in enumerate(groups) for name, needs in group}


def _geometry(x: Any) -> Hashable:
    """All that a lowering can tell about an operand. By `repr`, 0.0 and -0.0 differ."""
    if isinstance(x, Tensor):
        return (x[1:], x.resource.storage if x.memory else repr(x.resource))
    return (x,)


def _footprint(lowered: Lowered) -> _Footprint:
    can_fail = any(x.status for x in lowered.dispatches)
    return _Footprint(lowered.result.memory, [x.resources for x in lowered.dispatches], can_fail)


def _on_memory(lowered: Lowered, footprint: _Footprint) -> Lowered:
    result, stored, dispatches = lowered
    if resource := footprint.result:
        result = Tensor(resource, *result[1:])
        stored = stored and Stored(result, stored.layout, resource)
    return Lowered(result, stored, list(map(Dispatch.on, dispatches, footprint.dispatches)))


def _capacity(resource: Resource | None) -> Any:
    shape = resource.extents if isinstance(resource, Image) else ()
    return resource and (resource.storage, resource.nbytes, shape)


def _effect(lowered: Lowered) -> Any:
    work = [(x.shader, x.workgroups, x.defines, x.words, x.specialized) for x in lowered.dispatches]
    return (_geometry(lowered.result), lowered.stored and lowered.stored.layout, work)


class Repeats:
    """Put each chain through `learn` at one shape, and then through `reuse` at any others."""

    def __init__(self, forms: Forms) -> None:
        self._forms = forms
        self.followers: dict[str, _Follower] = {}
        # The followers that dispatch nothing. They can be skipped, and `view` gives their tensors.
        self.views: set[str] = set()
        self._leaders: dict[Hashable, str] = {}
        self._footprints: dict[str, _Footprint] = {}
        self._lowered: dict[str, Lowered] = {}
        self._compared: set[tuple[str, str]] = set()

    def learn(self, name: str, lower: Callable[[], Lowered], known: Known) -> Lowered:
        """Lower this chain, and record whether an earlier one gave the same dispatches."""
        if not self._forms:
            return lower()
        lowered = self._lowered[name] = lower()
        footprint = self._footprints[name] = _footprint(lowered)
        # A chain that can report bad data follows no other, since its error names its own node.
        if name not in self._forms or footprint.can_fail:
            return lowered
        form, needs = self._forms[name]
        leader = self._leaders.setdefault((form, *[_geometry(known(x)) for x in needs]), name)
        if leader == name or not self._matches(name, leader, known):
            return lowered
        pairs = zip(map(self._origin, needs), map(self._origin, self._forms[leader][1]))
        to_compare = {pair for pair in pairs if pair[0] != pair[1]} - self._compared
        self._compared |= to_compare
        self.followers[name] = _Follower(leader, footprint, to_compare)
        if not (to_compare or lowered.dispatches):
            self.views.add(name)
        return _on_memory(self._lowered[leader], footprint)  # Now they share their kernels too.

    def reuse(self, name: str, lower: Callable[[], Lowered], known: Known) -> Lowered:
        """Lower a leader, or copy its dispatches for a follower. This may raise OutdatedError."""
        if name not in self.followers:
            lowered = self._lowered[name] = lower()
            if _footprint(lowered) != self._footprints.get(name):
                raise OutdatedError
            return lowered
        leader, footprint, to_compare = self.followers[name]
        for own, other in to_compare:
            if _geometry(known(own)) != _geometry(known(other)):
                raise OutdatedError
        return _on_memory(self._lowered[leader], footprint)

    def view(self, name: str) -> Tensor:
        leader, footprint, _ = self.followers[name]
        return _on_memory(self._lowered[leader], footprint).result

    def _origin(self, name: str) -> str:
        """A value that is like this one at every shape."""
        return self.followers[name].leader if name in self.followers else name

    def _matches(self, name: str, leader: str, known: Known) -> bool:
        """Whether a chain did its leader's work, on resources that match one to one."""

        def resources(chain: str) -> list[Resource | None]:
            read = [x.memory for x in map(known, self._forms[chain][1]) if isinstance(x, Tensor)]
            return read + self._footprints[chain].resources

        pairs = set(zip(resources(leader), resources(name)))
        return (
            _effect(self._lowered[name]) == _effect(self._lowered[leader])
            and len(dict(pairs)) == len(pairs)
            and all(_capacity(a) == _capacity(b) for a, b in pairs)
        )

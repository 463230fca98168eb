"""Lowers a block that a model repeats only once for each new shape.

Steps with the same ops, attributes and operand strides give the same dispatches, on other memory.
One pass over all the steps shows which of them follow which. That holds at any other shape where
the leaders use the same memory as before, and the few values that were alike by chance still are.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from texeltwin.accelerated.compiler.memory_plan import Placed
from texeltwin.accelerated.kernels.dispatch import Dispatch
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.vulkan.memory import Image, Resource
from texeltwin.reference.graph import Graph, Node

# By the value that a step gives: a number for its form, and what it reads besides constants.
Forms = Mapping[str, tuple[int, Sequence[str]]]


class OutdatedError(Exception):
    """What was learnt does not hold at this shape."""


class Lowered(NamedTuple):
    result: Tensor
    placed: Placed | None
    dispatches: list[Dispatch]


# A value at the present shape: its Tensor if it has one, or else its Meta or integer.
Known = Callable[[str], Any]
Pass = Callable[[str, Callable[[], Lowered], Known], Lowered]


class _Footprint(NamedTuple):
    """The memory of a step's result, and of each of its dispatches."""

    result: Resource | None
    dispatches: list[tuple[Resource | None, ...]]
    reports: bool

    @property
    def resources(self) -> list[Resource | None]:
        return [self.result, *(x for resources in self.dispatches for x in resources)]


class _Follower(NamedTuple):
    leader: str
    footprint: _Footprint
    # Its operands and the leader's, where no earlier step shows that they are alike.
    doubts: set[tuple[str, str]]


def repeated_forms(
    graph: Graph, chains: Iterable[Sequence[Node]], placement: Callable[[str], Hashable]
) -> Forms:
    """Those of the chains that are like another."""
    alike = defaultdict(list)
    for chain in chains:
        made, needs = [x.output for x in chain], [x for node in chain for x in node.needs]
        place = (placement(made[-1]), made[-1] in graph.placements)
        shared = tuple(map({x: i for i, x in enumerate(needs + made)}.get, needs))
        fixed = tuple([x in graph.constants and graph.bounds[x] for x in needs])
        varying = [x for x in needs if x not in made and x not in graph.constants]
        alike[tuple([x.form for x in chain]), place, shared, fixed].append((made[-1], varying))
    groups = (group for group in alike.values() if len(group) > 1)
    return {name: (form, needs) for form, group in enumerate(groups) for name, needs in group}


def _geometry(x: Any) -> Hashable:
    """All that a lowering can tell about an operand. By `repr`, 0.0 and -0.0 differ."""
    if isinstance(x, Tensor):
        return (x[1:], x.resource.storage if x.memory else repr(x.resource))
    return (x,)


def _footprint(step: Lowered) -> _Footprint:
    reports = any(x.status for x in step.dispatches)
    return _Footprint(step.result.memory, [x.resources for x in step.dispatches], reports)


def _moved(step: Lowered, footprint: _Footprint) -> Lowered:
    result, placed, dispatches = step
    if resource := footprint.result:
        result = Tensor(resource, *result[1:])
        placed = placed and Placed(result, placed.layout, resource)
    return Lowered(result, placed, list(map(Dispatch.on, dispatches, footprint.dispatches)))


def _room(resource: Resource | None) -> Any:
    shape = resource.extents if isinstance(resource, Image) else ()
    return resource and (resource.storage, resource.nbytes, shape)


def _effect(step: Lowered) -> Any:
    work = [(x.shader, x.workgroups, x.defines, x.words, x.specialized) for x in step.dispatches]
    return (_geometry(step.result), step.placed and step.placed.layout, work)


class Repeats:
    """Put each step through `learn` at one shape, and then through `reuse` at any others."""

    def __init__(self, forms: Forms) -> None:
        self._forms = forms
        self.followers: dict[str, _Follower] = {}
        # The followers that do no work, and so need no turn: ask `view` for those that are read.
        self.views: set[str] = set()
        self._leaders: dict[Hashable, str] = {}
        self._footprints: dict[str, _Footprint] = {}
        self._steps: dict[str, Lowered] = {}
        self._doubted: set[tuple[str, str]] = set()

    def learn(self, name: str, lower: Callable[[], Lowered], known: Known) -> Lowered:
        """What `lower` gives."""
        if not self._forms:
            return lower()
        step = self._steps[name] = lower()
        footprint = self._footprints[name] = _footprint(step)
        # A step's errors name its own node.
        if name not in self._forms or footprint.reports:
            return step
        form, needs = self._forms[name]
        leader = self._leaders.setdefault((form, *[_geometry(known(x)) for x in needs]), name)
        if leader == name or not self._matches(name, leader, known):
            return step
        pairs = zip(map(self._origin, needs), map(self._origin, self._forms[leader][1]))
        doubts = {pair for pair in pairs if pair[0] != pair[1]} - self._doubted
        self._doubted |= doubts
        self.followers[name] = _Follower(leader, footprint, doubts)
        if not (doubts or step.dispatches):
            self.views.add(name)
        return _moved(self._steps[leader], footprint)  # So that they share their kernels at once.

    def reuse(self, name: str, lower: Callable[[], Lowered], known: Known) -> Lowered:
        """The same, without lowering a follower. Raises OutdatedError."""
        if name not in self.followers:
            step = self._steps[name] = lower()
            if _footprint(step) != self._footprints.get(name):
                raise OutdatedError
            return step
        leader, footprint, doubts = self.followers[name]
        for own, other in doubts:
            if _geometry(known(own)) != _geometry(known(other)):
                raise OutdatedError
        return _moved(self._steps[leader], footprint)

    def view(self, name: str) -> Tensor:
        leader, footprint, _ = self.followers[name]
        return _moved(self._steps[leader], footprint).result

    def _origin(self, name: str) -> str:
        """A value that is like this one at every shape."""
        return self.followers[name].leader if name in self.followers else name

    def _matches(self, name: str, leader: str, known: Known) -> bool:
        """Whether it did the same work, with a resource of its own for each of the leader's."""

        def resources(step: str) -> list[Resource | None]:
            read = [x.memory for x in map(known, self._forms[step][1]) if isinstance(x, Tensor)]
            return read + self._footprints[step].resources

        pairs = set(zip(resources(leader), resources(name)))
        return (
            _effect(self._steps[name]) == _effect(self._steps[leader])
            and len(dict(pairs)) == len(pairs)
            and all(_room(a) == _room(b) for a, b in pairs)
        )

"""Lowers a block that a model repeats only once for each new shape.

Steps with the same ops, attributes and operand strides give the same dispatches, on other memory.
Once two have been lowered side by side, it is known which resource stands for which.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from texeltwin.accelerated.dispatch import Dispatch
from texeltwin.accelerated.memory import Image, Resource
from texeltwin.accelerated.slots import Placed
from texeltwin.accelerated.tensor import Tensor

# From the resources of one step to those of another.
Swap = Mapping[Resource | None, Resource | None]


class Lowered(NamedTuple):
    result: Tensor
    placed: Placed | None
    dispatches: list[Dispatch]


def geometry(x: Tensor) -> Hashable:
    """All that a lowering can tell about an operand. By `repr`, 0.0 and -0.0 differ."""
    return (x[1:], x.resource.storage if x.memory else repr(x.resource))


def _moved(step: Lowered, swap: Swap) -> Lowered:
    result, placed, dispatches = step
    if resource := swap[result.memory]:
        result = Tensor(resource, *result[1:])
        placed = placed and Placed(result, placed.layout, resource)
    find = swap.__getitem__
    return Lowered(result, placed, [x.on(tuple(map(find, x.resources))) for x in dispatches])


def _room(resource: Resource | None) -> Any:
    shape = resource.extents if isinstance(resource, Image) else ()
    return resource and (resource.storage, resource.nbytes, shape)


def _effect(step: Lowered) -> Any:
    work = [(x.shader, x.workgroups, x.defines, x.words, x.specialized) for x in step.dispatches]
    return (geometry(step.result), step.placed and step.placed.layout, work)


def _resources(step: Lowered) -> list[Resource | None]:
    return [step.result.memory, *(x for dispatch in step.dispatches for x in dispatch.resources)]


class Repeats:
    def __init__(self) -> None:
        self._first: dict[Hashable, tuple[Lowered, list[Resource | None]]] = {}
        self._swaps: dict[str, Swap] = {}

    def new_shape(self) -> None:
        self._first = {}

    def lower(
        self,
        name: str,
        key: Hashable,
        operands: list[Resource | None],
        lower: Callable[[], Lowered],
    ) -> Lowered:
        """What `lower` gives. Steps that have one `key` differ only in the memory that they use."""
        first, read = self._first.get(key, (None, []))
        swap = self._swaps.get(name)
        if first and swap:
            try:
                if [swap[x] for x in read] == operands:
                    return _moved(first, swap)
            except KeyError:
                pass  # At this shape the first step uses other memory.
        # Lowering may replace this step's own resources.
        self._swaps.pop(name, None)
        own = lower()
        if any(dispatch.status for dispatch in own.dispatches):
            return own  # Its errors name its own node.
        if first is None:
            self._first[key] = (own, operands)
        elif _effect(first) == _effect(own):
            pairs = {(None, None), *zip(read + _resources(first), operands + _resources(own))}
            if len(dict(pairs)) == len(pairs) and all(_room(a) == _room(b) for a, b in pairs):
                self._swaps[name] = dict(pairs)
                return _moved(first, dict(pairs))  # So that they share their kernels at once.
        return own

"""Runs stages and copies each one's raw memory out by a transfer, past all of our shaders."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np

from texeltwin.accelerated.compiler.memory_plan import Placed
from texeltwin.accelerated.compiler.schedule import Stage
from texeltwin.accelerated.vulkan.commands import POISON, Bound, Commands, Queue, hazards_of
from texeltwin.accelerated.vulkan.memory import Buffer, Heap, Image, Resource, Use
from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.layout import Layout
from texeltwin.reference.protocol import Observation

# A large model is observed in parts, so that its intermediates are never all held at once.
_PART_BYTES = 32 << 20
Runnable = tuple[Stage, Sequence[Bound]]


def observe(
    queue: Queue, stages: Sequence[Runnable], fresh: Iterable[Resource], poison: bool
) -> Iterator[Observation]:
    part: list[tuple[Stage, Placed, Sequence[Bound]]] = []
    size = 0
    for i, (stage, bound) in enumerate(stages, 1):
        assert stage.placed
        part.append((stage, stage.placed, bound))
        size += stage.placed.resource.nbytes
        if size >= _PART_BYTES or i == len(stages):
            yield from _observe_part(queue, part, fresh, poison)
            part, size = [], 0


def _observe_part(
    queue: Queue,
    part: Sequence[tuple[Stage, Placed, Sequence[Bound]]],
    fresh: Iterable[Resource],
    poison: bool,
) -> list[Observation]:
    copies = [Buffer(placed.resource.nbytes) for _, placed, _ in part]
    source = Buffer(max(x.nbytes for x in copies) * poison)
    with (
        closing(Heap(queue.device, Use.HOST, [source, *copies])),
        closing(Commands(queue, fresh, transfers=True)) as commands,
    ):
        for (_, placed, dispatches), copy in zip(part, copies):
            if poison and dispatches:
                commands.poison(source, [placed.resource])
            commands.dispatch(*dispatches)
            commands.copy(placed.resource, copy)
        commands.run()
        observations = []
        for (stage, placed, dispatches), copy in zip(part, copies):
            dtype = placed.tensor.dtype
            memory, stray = divide(placed.resource, dtype, placed.layout, copy.mapped, poison)
            shaders = tuple([dispatch.label for dispatch in stage.dispatches])
            observations.append(
                Observation(
                    stage.name,
                    placed.layout,
                    memory,
                    shaders,
                    stage.covers,
                    stage.prepacked,
                    stray,
                    hazards_of(dispatches),
                )
            )
        return observations


def divide(
    resource: Resource, dtype: str, layout: Layout, raw: Array, poison: bool
) -> tuple[Array, Shape | None]:
    """The tensor's part of a resource, and the first place outside it that is no longer poison."""
    # As bytes, so that a bool that is neither 0 nor 1 shows.
    dtype = "uint8" if dtype == "bool" else dtype
    raw = raw[: resource.nbytes]
    whole = raw.view(dtype)
    if isinstance(resource, Image):
        whole = whole.reshape(*resource.extents[::-1], 4)
    inside = whole[tuple(map(slice, layout.extents[::-1]))]
    memory = inside.copy()
    if not poison:
        return memory, None
    inside.view(np.uint8)[...] = POISON
    if raw.min() == POISON:
        return memory, None
    place = [
        int(x)
        for x in np.unravel_index(int(np.argmax(raw != POISON)) // whole.itemsize, whole.shape)
    ]
    return memory, (*place[2::-1], *place[3:])

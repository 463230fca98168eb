"""Runs stages and copies each one's raw memory out by a transfer, which no shader can affect."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing

from texeltwin.accelerated.compiler.schedule import Stage
from texeltwin.accelerated.vulkan.commands import Commands, Queue, ReadyDispatch, hazards_of
from texeltwin.accelerated.vulkan.memory import Buffer, Heap, Resource, Use
from texeltwin.accelerated.vulkan.readback import read_back
from texeltwin.reference.protocol import Observation

# A large model is observed in parts, so that its intermediates are never all held at once.
_GROUP_BYTES = 32 << 20
Runnable = tuple[Stage, Sequence[ReadyDispatch]]


def in_groups[T](
    items: Sequence[T], nbytes: Callable[[T], int], full: int
) -> Iterator[Sequence[T]]:
    """Consecutive groups, each of which ends once it has `full` bytes."""
    start = total = 0
    for end, item in enumerate(items, 1):
        total += nbytes(item)
        if total >= full or end == len(items):
            yield items[start:end]
            start, total = end, 0


def observe(
    queue: Queue, stages: Sequence[Runnable], fresh: Iterable[Resource], poison: bool
) -> Iterator[Observation]:
    """Stages that store nothing are left out. `fresh` is as for Commands."""
    stored = [(stage.stored, stage, ready) for stage, ready in stages if stage.stored]
    for group in in_groups(stored, lambda x: x[0].resource.nbytes, _GROUP_BYTES):
        copies, observations = [Buffer(x.resource.nbytes) for x, _, _ in group], []
        source = Buffer(max(x.nbytes for x in copies) if poison else 0)
        with (
            closing(Heap(queue.device, Use.HOST, [source, *copies])),
            closing(Commands(queue, fresh, transfers=True)) as commands,
        ):
            for (x, _, ready), copy in zip(group, copies):
                if poison and ready:
                    commands.poison(source, [x.resource])
                commands.dispatch(*ready).copy(x.resource, copy)
            commands.run()
            for (x, stage, ready), copy in zip(group, copies):
                memory, stray = read_back(x.resource, x.tensor.dtype, x.layout, copy.mapped, poison)
                shaders = tuple([dispatch.label for dispatch in stage.dispatches])
                seen = (stage.name, x.layout, memory, shaders, stage.covers, stage.prepacked)
                observations.append(Observation(*seen, stray, hazards_of(ready)))
        yield from observations

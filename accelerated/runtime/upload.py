"""Puts a program's constants, and the start of its state, on the device."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice

from texeltwin.accelerated.compiler.constants import Upload
from texeltwin.accelerated.compiler.schedule import Scheduler, Stage
from texeltwin.accelerated.runtime.bind import Batch, Binder
from texeltwin.accelerated.runtime.observe import in_groups, observe
from texeltwin.accelerated.vulkan.commands import POISON, Commands, Queue, hazards_of
from texeltwin.accelerated.vulkan.descriptors import DescriptorSets
from texeltwin.accelerated.vulkan.memory import Buffer, Heap, Use
from texeltwin.reference.protocol import Hazard, Observation

# Constants are staged this many bytes at a time.
_GROUP_BYTES = 128 << 20


class Uploader:
    """Uploads constants and state, and owns their device memory."""

    def __init__(self, scheduler: Scheduler, binder: Binder, queue: Queue) -> None:
        self._scheduler, self._binder, self._queue = scheduler, binder, queue
        self._poison = scheduler.options.poison
        self._heaps = ExitStack()
        self.close = self._heaps.close
        self.stages: list[Stage] = []
        # By constant: what the shaders that uploaded it reported.
        self._hazards: dict[str, Hazard] = defaultdict(lambda: Hazard.NONE)

    def upload_pending(self) -> None:
        constants = self._scheduler.constants
        pending, constants.pending = constants.pending, []
        for group in in_groups(pending, lambda x: x.array.nbytes, _GROUP_BYTES):
            targets = [x.stored.resource for x in group]
            self._heaps.callback(Heap(self._binder.device, Use.DEVICE, targets).close)
            self.run(group)
            self.stages += [
                Stage(x.name, x.stored, x.dispatches, (), x.prepacked)
                for x in group
                if x.name in self._scheduler.graph.constants
            ]

    def run(self, uploads: Sequence[Upload]) -> None:
        """Fill the targets of these uploads, which already have their memory."""
        device, targets = self._binder.device, [x.stored.resource for x in uploads]
        batch = Batch(self._binder, [dispatch for x in uploads for dispatch in x.dispatches])
        params = Buffer(batch.params.size)
        poison = Buffer(max(x.nbytes for x in targets) if self._poison else 0)
        staging = [x.staging.resource for x in uploads if isinstance(x.staging.resource, Buffer)]
        with ExitStack() as stack:
            sets = stack.enter_context(closing(DescriptorSets(device)))
            stack.enter_context(closing(Heap(device, Use.UPLOAD, [params, poison, *staging])))
            commands = stack.enter_context(closing(Commands(self._queue, transfers=True)))
            commands.discard(targets)
            if self._poison:
                commands.poison(poison, targets)
                for buffer in staging:
                    buffer.mapped[:] = POISON
            params.mapped[: batch.params.size] = batch.params
            for upload in uploads:
                upload.staging.mapped()[...] = upload.array
            commands.dispatch(*(ready := batch.bind(params, sets))).run()
            rest = iter(ready)
            for upload in uploads:
                self._hazards[upload.name] |= hazards_of(islice(rest, len(upload.dispatches)))

    def observe(self) -> Iterator[Observation]:
        """The raw memory of each of the graph's constants."""
        for seen in observe(self._queue, [(x, ()) for x in self.stages], (), self._poison):
            yield replace(seen, hazards=self._hazards[seen.name])

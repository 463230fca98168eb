"""Records a program's commands once for each set of input shapes, and keeps the recordings."""

from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from texeltwin.accelerated.compiler.schedule import Schedule, Scheduler
from texeltwin.accelerated.runtime.bind import Batch, Binder
from texeltwin.accelerated.runtime.observe import Runnable
from texeltwin.accelerated.runtime.upload import Uploader
from texeltwin.accelerated.vulkan.commands import Commands, Queue
from texeltwin.accelerated.vulkan.descriptors import DescriptorSets
from texeltwin.accelerated.vulkan.memory import Buffer, Use
from texeltwin.reference.dtypes import Array
from texeltwin.reference.errors import Error, require
from texeltwin.reference.inputs import smaller_sizes
from texeltwin.reference.protocol import Arguments

# How many shapes keep their recorded commands, and how many keep their schedules too.
_MAX_PLANS, _MAX_RECENT = 256, 8


class Plan(NamedTuple):
    """One set of shapes, ready to run. Hundreds are kept, so it holds no more than a run needs."""

    # Staging memory: for each input with its position among the arguments, and for each output.
    inputs: Sequence[tuple[int, Array]]
    outputs: Sequence[Array]
    # The parameters of its dispatches, and the buffer that must hold them when it runs.
    words: Array
    params: Buffer
    # Where shaders report bad data, if any can.
    status: Array | None
    commands: Commands
    # The commands that advance the state.
    commit: Commands | None

    def close(self) -> None:
        self.commands.close()
        if self.commit:
            self.commit.close()


class Plans:
    def __init__(
        self, scheduler: Scheduler, binder: Binder, queue: Queue, uploader: Uploader
    ) -> None:
        self._scheduler, self._binder, self._queue = scheduler, binder, queue
        self._uploader, self._graph, self._memory = uploader, scheduler.graph, scheduler.memory
        self._sets, self._closed = DescriptorSets(binder.device), False
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._recent: deque[tuple[Plan, Schedule, Batch]] = deque(maxlen=_MAX_RECENT)
        # The plan whose parameters are now in the buffer.
        self.loaded: Plan | None = None
        # The schedule at the largest shapes, in case the first run has those shapes.
        self._unrecorded: Schedule | None = None
        names = [x.name for x in self._graph.inputs]
        # The positions of the inputs whose data the shapes depend on.
        self._read = {names.index(str(x.inputs[0])) for x in self._graph.nodes if x.reads_data}

    def prepare(self, eagerly: bool) -> None:
        """Plan memory at the largest shapes. Eagerly, also compile what any shape should need."""
        graph, scheduler = self._graph, self._scheduler
        schedule = scheduler.schedule(graph.bounds)
        if eagerly:
            # This teaches the specializer which parameters vary. Not every size suits the graph.
            for sizes in smaller_sizes(graph.inputs):
                with suppress(Error):
                    Batch(self._binder, scheduler.schedule(graph.infer(sizes)).dispatches)
            key = None if self._read else tuple(graph.largest_sizes)
            self._plans[key] = self._record(scheduler.schedule(graph.bounds))
            self._binder.pipelines.save()
        else:
            self._uploader.upload_pending()
            self._unrecorded = schedule

    def load(self, arguments: Arguments) -> Plan:
        """Find or record the plan for these arguments, and copy them to its staging memory."""
        key: Hashable = tuple([x if isinstance(x, int) else x.shape for x in arguments])
        if self._read:
            key = (key, *[np.asarray(arguments[i]).tobytes() for i in self._read])
        plan = self._plans.get(key)
        if plan is None:
            require(not self._closed, "the model is closed")
            metas = self._graph.infer(arguments)
            schedule, self._unrecorded = self._unrecorded, None
            if schedule is None or metas != self._graph.bounds:
                schedule = self._scheduler.schedule(metas)
            plan = self._plans[key] = self._record(schedule)
            if len(self._plans) > _MAX_PLANS:
                self._plans.popitem(last=False)[1].close()
        if plan is not self.loaded:
            self._plans.move_to_end(key)
            plan.params.mapped[: plan.words.size] = plan.words
            self.loaded = plan
        for position, staging in plan.inputs:
            staging[...] = arguments[position]
        return plan

    def load_stages(self, arguments: Arguments) -> tuple[Plan, list[Runnable]]:
        """Load a plan, and give its stages too, so that they can run one by one."""
        loaded = self.load(arguments)
        for plan, schedule, batch in self._recent:
            if plan is loaded:
                ready = iter(batch.bind(plan.params, self._sets))
                return plan, [(x, list(islice(ready, len(x.dispatches)))) for x in schedule.stages]
        # Its schedule is gone, so it must be recorded again. Loading made it the last.
        self._plans.popitem()[1].close()
        return self.load_stages(arguments)

    def _record(self, schedule: Schedule) -> Plan:
        self._uploader.upload_pending()
        batch = Batch(self._binder, schedule.dispatches)
        params = self._memory.mapped("params", batch.params.size, Use.UPLOAD)
        if self._memory.stale:
            self._forget()
            self._memory.allocate()
        commands, commit = self._commands(schedule, batch, params)
        status = None
        if self._scheduler.failures:
            status = self._memory.status().mapped.view(np.int32)
            status[0] = 0
        inputs = [(position, x.mapped()) for position, x in schedule.inputs.items()]
        outputs = [x.mapped() for x in schedule.outputs]
        plan = Plan(inputs, outputs, batch.params, params, status, commands, commit)
        self._recent.append((plan, schedule, batch))
        return plan

    def _commands(
        self, schedule: Schedule, batch: Batch, params: Buffer
    ) -> tuple[Commands, Commands | None]:
        """Record the stages, and apart from them the dispatches that advance the state."""
        commits, grids = len(schedule.commits), batch.grids()
        split = len(grids) - commits
        if self._recent:
            # Often only the grids differ from the last shape's, whose barriers then still serve.
            last, last_schedule, last_batch = self._recent[-1]
            if (last_batch.signatures, len(last_schedule.commits)) == (batch.signatures, commits):
                commit = last.commit and last.commit.with_grids(grids[split:])
                return last.commands.with_grids(grids[:split]), commit
        ready = batch.bind(params, self._sets)
        commands = Commands(self._queue, self._memory.transients).dispatch(*ready[:split])
        return commands, Commands(self._queue).dispatch(*ready[split:]) if commits else None

    def _forget(self) -> None:
        while self._plans:
            self._plans.popitem()[1].close()
        self._recent.clear()
        self._sets.close()

    def close(self) -> None:
        self._closed = True
        self._forget()

"""A graph on the device: prepacked once, recorded once for each shape, and replayed."""

import functools
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from texeltwin.accelerated.compiler.memory_plan import Slots
from texeltwin.accelerated.compiler.schedule import Schedule, Scheduler, Stage, Upload
from texeltwin.accelerated.kernels.specialization import Batch, Binder
from texeltwin.accelerated.runtime.observe import Runnable, observe
from texeltwin.accelerated.runtime.timing import time_stages
from texeltwin.accelerated.user_shader.image_copy import copied
from texeltwin.accelerated.vulkan.api import closer
from texeltwin.accelerated.vulkan.commands import POISON, Bound, Commands, Queue, hazards_of
from texeltwin.accelerated.vulkan.descriptors import DescriptorSets
from texeltwin.accelerated.vulkan.memory import Buffer, Heap, Resource, Use
from texeltwin.reference.dtypes import Array, dtype_of
from texeltwin.reference.errors import DataError, Error, require
from texeltwin.reference.graph import Graph
from texeltwin.reference.inputs import smaller_sizes
from texeltwin.reference.layout import Layout
from texeltwin.reference.protocol import (
    Arguments,
    Command,
    Hazard,
    Observation,
    Options,
    Program,
    Timing,
)

# How many shapes keep their recorded commands, and how many their dispatches too.
_MAX_PLANS, _MAX_MADE = 256, 8
# Constants are staged this many bytes at a time.
_UPLOAD_BYTES = 128 << 20
_HALF_STORE_FAULT = (
    "its stores to fp16 images spoil NaN, infinity or their neighbours, "
    "so our kernels write those images as integers"
)


class Plan(NamedTuple):
    """One set of shapes, ready to run. Hundreds are kept, so it holds no more than a run needs."""

    inputs: Sequence[tuple[int, Array]]
    outputs: Sequence[Array]
    # The parameters of its dispatches, and where they must be when it runs.
    words: Array
    params: Buffer
    status: Array | None
    commands: Commands
    commit: Commands | None

    def close(self) -> None:
        for part in (self.commands, self.commit):
            if part:
                part.close()


class _Made(NamedTuple):
    """A plan, and what it was made from."""

    plan: Plan
    schedule: Schedule
    batch: Batch


def _by_stage(stages: Sequence[Stage], bound: Iterator[Bound]) -> list[Runnable]:
    return [(stage, [next(bound) for _ in stage.dispatches]) for stage in stages]


def _close_all(plans: "OrderedDict[Hashable, Plan]") -> None:
    while plans:
        plans.popitem()[1].close()


class VulkanProgram:
    def __init__(
        self, graph: Graph, options: Options, binder: Binder, build: Callable[..., Program]
    ) -> None:
        # This also keeps the backend's device from being collected while the program is in use.
        self.compile_piece = functools.partial(build, binder=binder)
        self._graph, self._poison, self._binder = graph, options.poison, binder
        self._cleanup = ExitStack()
        self.close = closer(self, self._cleanup.close)
        device = binder.device
        self._queue = self._cleanup.enter_context(closing(Queue(device)))
        self.slots = self._cleanup.enter_context(
            closing(Slots(device, binder.limits, options.poison))
        )
        self._sets = self._cleanup.enter_context(closing(DescriptorSets(device)))
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._cleanup.callback(_close_all, self._plans)
        self._last: Plan | None = None
        self._made: deque[_Made] = deque(maxlen=_MAX_MADE)
        self._stored: list[Stage] = []
        # By constant, what the shaders that uploaded it reported.
        self._hazards: dict[str, Hazard] = {}
        # The schedule at the bounds, for a first run that turns out to be there too.
        self._unrecorded: Schedule | None = None
        has_fault = not binder.device.limits.half_stores
        self.device_faults = [_HALF_STORE_FAULT] if has_fault else []
        names = [x.name for x in graph.inputs]
        # The shapes depend on the data of these inputs.
        self._read = {names.index(str(node.inputs[0])) for node in graph.nodes if node.op == "item"}
        # Atomic float sums come in any order.
        self.repeatable = all(node.op != "scatter_add" for node in graph.nodes)
        try:
            self._scheduler = Scheduler(graph, options, device, binder.limits, self.slots)
            self._build(eagerly=options.specialized is None)
        except BaseException:
            self.close()
            raise

    def _build(self, eagerly: bool) -> None:
        """Size the memory at the bounds. Eagerly, also compile all that any shape should need."""
        graph = self._graph
        schedule = self._scheduler.schedule(graph.bounds)
        if eagerly:
            for sizes in smaller_sizes(graph.inputs):
                # Not every size in range need suit the graph.
                with suppress(Error):
                    self._batch(self._scheduler.schedule(graph.infer(sizes)))
            schedule = self._scheduler.schedule(graph.bounds)
        self._upload_pending()
        if eagerly:
            plan = self._record(schedule)
            self._plans[None if self._read else tuple(graph.largest_sizes)] = plan
            self._binder.pipelines.save()
        else:
            self._unrecorded = schedule

    def _batch(self, schedule: Schedule) -> Batch:
        dispatches = [dispatch for stage in schedule.stages for dispatch in stage.dispatches]
        return Batch(self._binder, dispatches + schedule.commits)

    def _upload_pending(self) -> None:
        pending, self._scheduler.pending = self._scheduler.pending, []
        group: list[Upload] = []
        size = 0
        for i, upload in enumerate(pending, 1):
            group.append(upload)
            size += upload.array.nbytes
            if size >= _UPLOAD_BYTES or i == len(pending):
                heap = Heap(self._binder.device, Use.DEVICE, _targets(group))
                self._cleanup.callback(heap.close)
                self._upload(group)
                self._stored += [x.stage for x in group if x.stage.name in self._graph.constants]
                group, size = [], 0

    def _upload(self, uploads: Sequence[Upload]) -> None:
        with ExitStack() as stack:
            dispatches = [dispatch for x in uploads for dispatch in x.stage.dispatches]
            batch = Batch(self._binder, dispatches)
            sets = stack.enter_context(closing(DescriptorSets(self._binder.device)))
            params, targets = Buffer(batch.params.size), _targets(uploads)
            poison = Buffer(max(x.nbytes for x in targets) * self._poison)
            staging = [
                x.staging.resource for x in uploads if isinstance(x.staging.resource, Buffer)
            ]
            stack.enter_context(
                closing(Heap(self._binder.device, Use.UPLOAD, [params, poison, *staging]))
            )
            params.mapped[: batch.params.size] = batch.params
            for buffer in staging if self._poison else ():
                buffer.mapped[:] = POISON
            for upload in uploads:
                upload.staging.mapped()[...] = upload.array
            commands = stack.enter_context(closing(Commands(self._queue, transfers=True)))
            commands.discard(targets)
            if self._poison:
                commands.poison(poison, targets)
            commands.dispatch(*(every := batch.bind(params, sets))).run()
            for stage, own in _by_stage([x.stage for x in uploads], iter(every)):
                self._hazards[stage.name] = self._hazards.get(stage.name, Hazard.NONE) | hazards_of(
                    own
                )

    def _record(self, schedule: Schedule) -> Plan:
        batch = self._batch(schedule)
        params = self.slots.mapped("params", batch.params.size, Use.UPLOAD)
        if self.slots.stale:
            _close_all(self._plans)
            self._made.clear()
            self._sets.close()
            self.slots.allocate()
        commands, commit = self._commands(schedule, batch, params)
        status = None
        if self._scheduler.failures:
            status = self.slots.mapped("status", 4, Use.HOST).mapped.view(np.int32)
            status[0] = 0
        inputs = [(position, x.mapped()) for position, x in schedule.inputs.items()]
        outputs = [x.mapped() for x in schedule.outputs]
        plan = Plan(inputs, outputs, batch.params, params, status, commands, commit)
        self._made.append(_Made(plan, schedule, batch))
        return plan

    def _commands(
        self, schedule: Schedule, batch: Batch, params: Buffer
    ) -> tuple[Commands, Commands | None]:
        """Those of the stages, and those that advance the state."""
        last, commits = next(reversed(self._made), None), len(schedule.commits)
        if last and (last.batch.wiring, len(last.schedule.commits)) == (batch.wiring, commits):
            grids, commit = batch.grids(), last.plan.commit
            split = len(grids) - commits
            return last.plan.commands.again(grids[:split]), commit and commit.again(grids[split:])
        bound = batch.bind(params, self._sets)
        split = len(bound) - commits
        commands = Commands(self._queue, self.slots.shared).dispatch(*bound[:split])
        return commands, Commands(self._queue).dispatch(*bound[split:]) if commits else None

    def _load_stages(self, arguments: Arguments) -> tuple[Plan, list[Runnable]]:
        """`_load`, with the stages to run one by one. An old plan must be made again for that."""
        loaded = self._load(arguments)
        for plan, schedule, batch in self._made:
            if plan is loaded:
                return plan, _by_stage(schedule.stages, iter(batch.bind(plan.params, self._sets)))
        self._plans.popitem()[1].close()  # The one just loaded is last.
        return self._load_stages(arguments)

    def _load(self, arguments: Arguments) -> Plan:
        """Find or make the plan for these arguments, and stage them."""
        key: Hashable = tuple([x if isinstance(x, int) else x.shape for x in arguments])
        if self._read:
            key = (key, *[np.asarray(arguments[i]).tobytes() for i in self._read])
        plan = self._plans.get(key)
        if plan is None:
            require(self.close.alive, "the model is closed")
            metas = self._graph.infer(arguments)
            schedule, self._unrecorded = self._unrecorded, None
            if schedule is None or metas != self._graph.bounds:
                schedule = self._scheduler.schedule(metas)
            self._upload_pending()
            plan = self._plans[key] = self._record(schedule)
            if len(self._plans) > _MAX_PLANS:
                self._plans.popitem(last=False)[1].close()
        if plan is not self._last:
            self._plans.move_to_end(key)
            plan.params.mapped[: plan.words.size] = plan.words
            self._last = plan
        for position, staging in plan.inputs:
            staging[...] = arguments[position]
        return plan

    def _check(self, plan: Plan) -> None:
        if plan.status is not None and (number := plan.status[0]):
            plan.status[0] = 0
            raise DataError(list(self._scheduler.failures)[number - 1])

    def run(self, arguments: Arguments) -> list[Array]:
        plan = self._load(arguments)
        plan.commands.run()
        self._check(plan)
        if plan.commit:
            plan.commit.run()
        return [staging.copy() for staging in plan.outputs]

    def reset(self) -> None:
        if self._scheduler.state_uploads:
            self._upload(self._scheduler.state_uploads)

    def prepacked(self) -> Iterator[Observation]:
        for seen in observe(self._queue, [(x, ()) for x in self._stored], (), self._poison):
            yield replace(seen, hazards=self._hazards[seen.name])

    def observe(self, arguments: Arguments) -> Iterator[Observation]:
        plan, stages = self._load_stages(arguments)
        stored = [(stage, bound) for stage, bound in stages if stage.placed]
        for observation in observe(self._queue, stored, self.slots.shared, self._poison):
            self._check(plan)
            yield observation

    def copied(self, layout: Layout, texels: Array) -> Array:
        if self._binder.limits.stores_as_bits(dtype_of(texels)):
            return texels  # Our kernels do not use the stores that the copy would test.
        return copied(self._binder.device, layout, texels)

    def commands(self) -> Sequence[Command | None]:
        return self._last.commands.log if self._last else ()

    def profile(self, arguments: Arguments) -> list[Timing]:
        """The time of each shader, in a run that does not advance the state."""
        plan, stages = self._load_stages(arguments)
        timings = time_stages(self._queue, stages, self.slots.shared)
        self._check(plan)
        return timings


def _targets(uploads: Sequence[Upload]) -> list[Resource]:
    return [x.stage.placed.resource for x in uploads if x.stage.placed]

"""A compiled graph on the device: the `Program` and `Observable` of the backend protocol."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing

from texeltwin.accelerated.compiler.memory_plan import MemoryPlan
from texeltwin.accelerated.compiler.schedule import Scheduler
from texeltwin.accelerated.lowering.profile import profile_of
from texeltwin.accelerated.lowering.registry import LOWERINGS
from texeltwin.accelerated.runtime.bind import Batch, Binder
from texeltwin.accelerated.runtime.observe import observe
from texeltwin.accelerated.runtime.plans import Plan, Plans
from texeltwin.accelerated.runtime.timing import time_stages
from texeltwin.accelerated.runtime.upload import Uploader
from texeltwin.accelerated.user_shader.image_copy import copied
from texeltwin.accelerated.vulkan.api import closer
from texeltwin.accelerated.vulkan.commands import Queue
from texeltwin.reference.dtypes import Array, dtype_of
from texeltwin.reference.errors import DataError
from texeltwin.reference.graph import Graph
from texeltwin.reference.layout import Layout
from texeltwin.reference.protocol import Arguments, Command, Observation, Options, Program, Timing

_HALF_STORE_FAULT = (
    "its stores to fp16 images spoil NaN, infinity or their neighbours, "
    "so our kernels write those images as integers"
)


class VulkanProgram:
    def __init__(
        self, graph: Graph, options: Options, binder: Binder, build: Callable[..., Program]
    ) -> None:
        # Builds a part of the graph on the same kernels. It also keeps the backend alive.
        self.compile_piece = functools.partial(build, binder=binder)
        self._poison, self._binder = options.poison, binder
        self.device_faults = [] if binder.device.limits.half_stores else [_HALF_STORE_FAULT]
        self.repeatable = all(LOWERINGS[x.op].repeatable for x in graph.nodes if x.op in LOWERINGS)
        self.memory = MemoryPlan(binder.device, binder.specializer.limits, options.poison)
        self._scheduler = Scheduler(graph, options, profile_of(binder.device), self.memory)
        with ExitStack() as stack:
            self._queue = stack.enter_context(closing(Queue(binder.device)))
            self._uploader = Uploader(self._scheduler, binder, self._queue)
            self._plans = Plans(self._scheduler, binder, self._queue, self._uploader)
            for part in (self.memory, self._uploader, self._plans):
                stack.callback(part.close)
            self._plans.prepare(eagerly=options.specialized is None)
            self.close = closer(self, stack.pop_all().close)

    def _raise_for_bad_data(self, plan: Plan) -> None:
        if plan.status is not None and (number := plan.status[0]):
            plan.status[0] = 0
            raise DataError(list(self._scheduler.failures)[number - 1])

    def run(self, arguments: Arguments) -> list[Array]:
        plan = self._plans.load(arguments)
        plan.commands.run()
        self._raise_for_bad_data(plan)
        if plan.commit:
            plan.commit.run()
        return [staging.copy() for staging in plan.outputs]

    def reset(self) -> None:
        if self._scheduler.state_uploads:
            self._uploader.run(self._scheduler.state_uploads)

    def prepacked(self) -> Iterator[Observation]:
        return self._uploader.observe()

    def observe(self, arguments: Arguments) -> Iterator[Observation]:
        plan, stages = self._plans.load_stages(arguments)
        for observation in observe(self._queue, stages, self.memory.transients, self._poison):
            self._raise_for_bad_data(plan)
            yield observation

    def copied(self, layout: Layout, texels: Array) -> Array:
        """What the device makes of these texels in a plain copy between two images."""
        if self.memory.limits.stores_as_bits(dtype_of(texels)):
            return texels  # Our kernels do not use the stores that the copy would test.
        return copied(self._binder.device, layout, texels)

    def commands(self) -> Sequence[Command | None]:
        return self._plans.loaded.commands.log if self._plans.loaded else ()

    def profile(self, arguments: Arguments) -> list[Timing]:
        """The time of each shader, in a run that does not advance the state."""
        plan, stages = self._plans.load_stages(arguments)
        timings = time_stages(self._queue, stages, self.memory.transients)
        self._raise_for_bad_data(plan)
        return timings

    def sources(self) -> Iterator[tuple[str, str, str]]:
        """For each dispatch at the largest shapes: its value's name, its shader, and its GLSL."""
        _, pipelines, _, specializer = self._binder
        schedule = self._scheduler.schedule(self._scheduler.graph.bounds)
        Batch(self._binder, schedule.dispatches)  # This shows the specializer every dispatch.
        for stage in (*self._uploader.stages, *schedule.stages):
            for x in stage.dispatches:
                yield stage.name, x.label, pipelines.sources.text(specializer.kernel(x), x)

"""Lowers a graph at one set of shapes to a list of dispatches."""

import math
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import texeltwin.accelerated.ops  # noqa: F401  Fills the registry.
from texeltwin.accelerated.compiler.constants import Constants
from texeltwin.accelerated.compiler.fusion import chains
from texeltwin.accelerated.compiler.memory_plan import MemoryPlan, Stored
from texeltwin.accelerated.compiler.placements import Placements
from texeltwin.accelerated.compiler.repeats import Lowered, OutdatedError, Pass, Repeats, forms_of
from texeltwin.accelerated.kernels.dispatch import Dispatch
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import ANYWHERE, Constant, Context
from texeltwin.accelerated.lowering.each import copy
from texeltwin.accelerated.lowering.profile import Profile
from texeltwin.accelerated.lowering.registry import LOWERINGS
from texeltwin.accelerated.vulkan.memory import ITEM_SIZES, Buffer, Resource, Use
from texeltwin.reference.dtypes import Shape
from texeltwin.reference.graph import Graph, Metas, Node, Placement
from texeltwin.reference.inputs import Input
from texeltwin.reference.op import Meta
from texeltwin.reference.protocol import Options


class Stage(NamedTuple):
    """The dispatches that give one value."""

    name: str
    # None for the download of an output.
    stored: Stored | None
    dispatches: Sequence[Dispatch]
    # The outputs of the nodes that they compute.
    covers: tuple[str, ...] = ()
    prepacked: tuple[str, int] | None = None


@dataclass
class Schedule:
    # The staging tensors of the inputs, by their position among the arguments, and of the outputs.
    inputs: dict[int, Tensor] = field(default_factory=dict)
    outputs: list[Tensor] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    # The dispatches that advance the state. They run only if the stages found no bad data.
    commits: list[Dispatch] = field(default_factory=list)

    @property
    def dispatches(self) -> list[Dispatch]:
        return [x for stage in self.stages for x in stage.dispatches] + self.commits


class Scheduler:
    """Lowers one graph, at any shapes. It is the `Compiler` of each lowering's Context."""

    def __init__(
        self, graph: Graph, options: Options, profile: Profile, memory: MemoryPlan
    ) -> None:
        self.graph, self.options, self.profile, self.memory = graph, options, profile, memory
        self.limits, self.metas, self.constants = memory.limits, graph.bounds, Constants(memory)
        self.choices: dict[Hashable, Any] = {}
        # The number of each message that a shader can report.
        self.failures: dict[str, int] = {}
        fusable = list(chains(graph))
        self._chains = [(chain, tuple([x.output for x in chain])) for chain in fusable]
        self._placements = Placements(graph, options, profile, fusable)
        self._states = {
            x.name: self.constant(
                Constant(x.name, x.name, x.start.view, self._placements.of(x.name))
            )
            for x in graph.states
        }
        self.state_uploads = list(self.constants.pending)
        self._values: dict[str, Tensor] = {}
        self._stored: dict[str, Stored] = {}
        self._forms = forms_of(graph, fusable, self._placements.of)
        self._repeats = Repeats(self._forms)

    def value(self, name: str, placement: Placement = ANYWHERE) -> Tensor:
        if isinstance(known := self._known(name), Tensor):
            return known
        placement, array = self._placements.of(name, placement), self.graph.constants[name]
        return self.constant(Constant((name, placement), name, array.view, placement))

    def constant(self, wanted: Constant) -> Tensor:
        return self.constants.get(self, wanted)

    def result(self, name: str, order: Shape, time: int) -> Tensor:
        meta, order = self.metas[name], self._placements.orders.get(name, order)
        if 0 in meta.shape:
            return Tensor.without_memory(*meta)
        stored = self.memory.transient(name, meta, self._placements.of(name), order)
        self.memory.keep_alive([stored.resource], time)
        self._stored[name] = stored
        return stored.tensor

    def scratch(self, key: Hashable, meta: Meta, placement: Placement, order: Shape) -> Tensor:
        if 0 in meta.shape:
            return Tensor.without_memory(*meta)
        return self.memory.transient(key, meta, placement, order).tensor

    def keep_alive(self, resources: Iterable[Resource | None], time: int) -> None:
        self.memory.keep_alive(resources, time)

    def failure(self, message: str) -> tuple[Buffer, int]:
        return self.memory.status(), self.failures.setdefault(message, len(self.failures) + 1)

    def schedule(self, metas: Metas) -> Schedule:
        if self._repeats.followers:
            with suppress(OutdatedError):
                return self._schedule(metas, self._repeats.reuse)
        self._repeats = Repeats(self._forms)
        return self._schedule(metas, self._repeats.learn)

    def _known(self, name: str) -> Any:
        if name in self._repeats.views:
            return self._repeats.view(name)
        return self._values.get(name) or self.metas[name]

    def _staging(self, key: Hashable, meta: Meta, use: Use) -> Tensor:
        buffer = self.memory.mapped(key, math.prod(meta.shape) * ITEM_SIZES[meta.dtype], use)
        return Tensor.contiguous(buffer, meta.dtype, meta.shape)

    def _schedule(self, metas: Metas, through: Pass) -> Schedule:
        self.metas, self._values, self._stored = metas, dict(self._states), {}
        schedule, known = Schedule(), self._known

        def add(name: str, covers: tuple[str, ...], lowered: Lowered) -> None:
            self._values[name], stored, dispatches = lowered
            if dispatches:
                schedule.stages.append(Stage(name, stored, dispatches, covers))

        for position, x in enumerate(self.graph.inputs):
            if isinstance(x, Input):
                staging = self._staging(x.name, metas[x.name], Use.UPLOAD)
                schedule.inputs[position] = staging
                add(x.name, (), through(x.name, partial(self._upload, x.name, staging), known))
        for time, (chain, names) in enumerate(self._chains, 1):
            if names[-1] in self._repeats.views:
                continue
            if metas[names[0]] == metas[names[-1]]:
                add(names[-1], names, through(names[-1], partial(self._lower, chain, time), known))
                continue
            # A residual has broadcast the product to a larger shape, which no epilogue can do.
            for name, node in zip(names, chain):
                lower = partial(self._lower, [node], time)
                add(name, (name,), through(f"{name} unfused", lower, known))
        end = len(self._chains) + 1
        for position, name in enumerate(self.graph.outputs):
            ctx = Context(self, name, time=end, site=f"output {position}")
            source, staging = self.value(name), self._staging(position, metas[name], Use.HOST)
            schedule.outputs.append(copy(ctx, source, staging))
            schedule.stages.append(Stage(name, None, ctx.dispatches))
        schedule.commits = self._commit(end + 1)
        return schedule

    def _upload(self, name: str, staging: Tensor) -> Lowered:
        if name in self._placements.left_in_staging:
            return Lowered(staging, None, [])
        ctx = Context(self, name)
        result = copy(ctx, staging, ctx.result())
        return Lowered(result, self._stored.get(name), ctx.dispatches)

    def _lower(self, nodes: Sequence[Node], time: int) -> Lowered:
        name = nodes[-1].output
        ctx = Context(self, name, nodes, time)
        result = LOWERINGS[ctx.node.op].lower(ctx, **ctx.node.attrs_in(self.metas))
        # A view must become a tensor of its own if the user asked for a placement.
        if name not in self._stored and name in self.graph.placements:
            result = copy(ctx, result, ctx.result())
        return Lowered(result, self._stored.get(name), ctx.dispatches)

    def _commit(self, time: int) -> list[Dispatch]:
        ctx = Context(self, "", time=time, site="state")
        resources = {tensor.resource for tensor in self._states.values()}
        sources = {s.name: self.value(s.next) for s in self.graph.states if s.next != s.name}
        for name, source in sources.items():
            # A view of some state must be saved before any state changes.
            if source.resource in resources:
                sources[name] = copy(ctx, source, ctx.scratch(name, source.sizes, source.dtype))
        for name, source in sources.items():
            copy(ctx, source, self._states[name])
        return ctx.dispatches

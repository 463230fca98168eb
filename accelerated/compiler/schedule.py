"""A graph at one set of shapes, as a list of dispatches."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import texeltwin.accelerated.ops  # noqa: F401  Fills the registry.
from texeltwin.accelerated.compiler.fusion import chains
from texeltwin.accelerated.compiler.memory_plan import Placed, Slots
from texeltwin.accelerated.compiler.placements import Placements
from texeltwin.accelerated.compiler.repeats import (
    Lowered,
    OutdatedError,
    Pass,
    Repeats,
    repeated_forms,
)
from texeltwin.accelerated.kernels.dispatch import Dispatch
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import ANYWHERE, LOWERINGS, Step
from texeltwin.accelerated.vulkan.device import Device
from texeltwin.accelerated.vulkan.limits import Limits
from texeltwin.accelerated.vulkan.memory import ITEM_SIZES, Buffer, Use
from texeltwin.reference.dtypes import Array, Shape, dtype_of
from texeltwin.reference.graph import Graph, Metas, Node, Placement, check_limits
from texeltwin.reference.inputs import Input
from texeltwin.reference.op import Meta
from texeltwin.reference.protocol import Options


class Stage(NamedTuple):
    """The dispatches that fill one stored tensor."""

    name: str
    placed: Placed | None
    dispatches: Sequence[Dispatch]
    covers: tuple[str, ...] = ()
    prepacked: tuple[str, int] | None = None


class Upload(NamedTuple):
    """A stage that runs once, from an array that must first be put in `staging`."""

    stage: Stage
    staging: Tensor
    array: Array


@dataclass
class Schedule:
    # The staging tensors of the inputs, by their position among the arguments, and of the outputs.
    inputs: dict[int, Tensor] = field(default_factory=dict)
    outputs: list[Tensor] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    # What advances the state. It runs only once the stages have found no bad data.
    commits: list[Dispatch] = field(default_factory=list)


def _nothing(meta: Meta) -> Tensor:
    return Tensor.literal(0, meta.dtype).expand(meta.shape)


class Scheduler:
    """Lowers one graph, at any shapes. It keeps what must stay the same from shape to shape."""

    def __init__(
        self,
        graph: Graph,
        options: Options,
        device: Device,
        limits: Limits,
        slots: Slots,
    ) -> None:
        self.graph, self.options, self.limits, self.slots = graph, options, limits, slots
        self.is_cpu, self.subgroup = device.is_cpu, device.subgroup_size
        self.metas: Metas = graph.bounds
        self.choices: dict[Hashable, Any] = {}
        self.failures: dict[str, int] = {}
        # Constants that a lowering has asked for, and that are not yet on the device.
        self.pending: list[Upload] = []
        self._constants: dict[Hashable, Tensor] = {}
        fusable = list(chains(graph))
        self._chains = [(chain, tuple([x.output for x in chain])) for chain in fusable]
        self.placements = Placements(graph, options, device, fusable)
        self._states = {
            s.name: self.constant(s.name, s.name, s.start.view, self.placements.of(s.name))
            for s in graph.states
        }
        self.state_uploads = list(self.pending)
        self._values: dict[str, Tensor] = {}
        self._placed: dict[str, Placed] = {}
        self._forms = repeated_forms(graph, fusable, self.placements.of)
        self._repeats = Repeats(self._forms)

    def failure_number(self, message: str) -> int:
        return self.failures.setdefault(message, len(self.failures) + 1)

    def value(self, name: str, place: Placement = ANYWHERE) -> Tensor:
        if isinstance(known := self._known(name), Tensor):
            return known
        place = self.placements.of(name, place)
        return self.constant((name, place), name, lambda: self.graph.constants[name], place)

    def constant(
        self,
        key: Hashable,
        name: str,
        data: Callable[[], Array],
        place: Placement,
        prepack: tuple[Shape, tuple[str, int], Callable[[Step, Tensor, Tensor], object]]
        | None = None,
    ) -> Tensor:
        """An array on the device, uploaded once. `prepack` is its sizes, method and shader."""
        if key in self._constants:
            return self._constants[key]
        array = data()
        dtype = dtype_of(array)
        if not array.size:
            return _nothing(Meta(array.shape, dtype))
        sizes, method, fill = prepack or (array.shape, None, Step.copy)
        placed = self.slots.lasting(sizes, dtype, place)
        # Staged in its own memory order, so that the host never transposes a weight.
        order = sorted(range(array.ndim), key=lambda dim: -abs(array.strides[dim]))
        array = array.transpose(order)
        staging = Tensor.contiguous(Buffer(array.nbytes), dtype, array.shape)
        step = Step(self, name, site="constant")
        fill(step, staging.permute(np.argsort(order).tolist()), placed.tensor)
        self.pending.append(
            Upload(Stage(name, placed, step.dispatches, (), method), staging, array)
        )
        self._constants[key] = placed.tensor
        return placed.tensor

    def transient(
        self, key: Hashable, meta: Meta, place: Placement, order: Shape, time: int
    ) -> tuple[Tensor, Placed | None]:
        if 0 in meta.shape:
            return _nothing(meta), None
        check_limits(meta)
        placed = self.slots.tensor(key, meta.shape, meta.dtype, place, order)
        self.slots.keep([placed.tensor.resource], time)
        return placed.tensor, placed

    def allocate(self, name: str, order: Shape, time: int) -> Tensor:
        place, order = self.placements.of(name), self.placements.orders.get(name, order)
        tensor, placed = self.transient(name, self.metas[name], place, order, time)
        if placed:
            self._placed[name] = placed
        return tensor

    def _staging(self, key: Hashable, meta: Meta, use: Use) -> Tensor:
        tensor = _nothing(meta)
        buffer = self.slots.mapped(key, tensor.numel * ITEM_SIZES[meta.dtype], use)
        return Tensor.contiguous(buffer, meta.dtype, meta.shape)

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

    def _schedule(self, metas: Metas, through: Pass) -> Schedule:
        self.metas, self._values, self._placed = metas, dict(self._states), {}
        schedule, known = Schedule(), self._known

        def add(name: str, covers: tuple[str, ...], step: Lowered) -> None:
            self._values[name], placed, dispatches = step
            if dispatches:
                schedule.stages.append(Stage(name, placed, dispatches, covers))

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
            # An addend has broadcast the product to a larger shape, which no epilogue can.
            for name, node in zip(names, chain):
                lower = partial(self._lower, [node], time)
                add(name, (name,), through(f"{name} unfused", lower, known))
        end = len(self._chains) + 1
        for position, name in enumerate(self.graph.outputs):
            step = Step(self, name, time=end, site=f"output {position}")
            schedule.outputs.append(
                step.copy(self.value(name), self._staging(position, metas[name], Use.HOST))
            )
            schedule.stages.append(Stage(name, None, step.dispatches))
        schedule.commits = self._commit(end + 1)
        return schedule

    def _upload(self, name: str, staging: Tensor) -> Lowered:
        if name in self.placements.left_in_staging:
            return Lowered(staging, None, [])
        step = Step(self, name)
        result = step.copy(staging, step.result())
        return Lowered(result, self._placed.get(name), step.dispatches)

    def _lower(self, nodes: Sequence[Node], time: int) -> Lowered:
        name = nodes[-1].output
        step = Step(self, name, nodes, time)
        result = LOWERINGS[step.node.op](step, **step.node.attrs_in(self.metas))
        if name not in self._placed and name in self.graph.placements:
            result = step.copy(result, step.result())
        return Lowered(result, self._placed.get(name), step.dispatches)

    def _commit(self, time: int) -> list[Dispatch]:
        step = Step(self, "", time=time, site="state")
        resources = {tensor.resource for tensor in self._states.values()}
        sources = {s.name: self.value(s.next) for s in self.graph.states if s.next != s.name}
        for name, source in sources.items():
            # A view of some state must be saved before any state changes.
            if source.resource in resources:
                sources[name] = step.copy(source, step.scratch(name, source.sizes, source.dtype))
        for name, source in sources.items():
            step.copy(source, self._states[name])
        return step.dispatches

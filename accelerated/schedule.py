"""A graph at one set of shapes, as a list of dispatches."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import texeltwin.accelerated.ops  # noqa: F401  Fills the registry.
from texeltwin.accelerated.device import Device
from texeltwin.accelerated.dispatch import Dispatch
from texeltwin.accelerated.fusion import chains
from texeltwin.accelerated.limits import Limits
from texeltwin.accelerated.memory import ITEM_SIZES, Buffer, Use
from texeltwin.accelerated.repeats import Lowered, Repeats, geometry
from texeltwin.accelerated.slots import Placed, Slots
from texeltwin.accelerated.step import ANYWHERE, LOWERINGS, Step
from texeltwin.accelerated.tensor import Tensor, channels_last
from texeltwin.reference.dtypes import Array, Shape, dtype_of
from texeltwin.reference.graph import Graph, Metas, Node, Placement, check_limits
from texeltwin.reference.inputs import Input
from texeltwin.reference.op import Meta
from texeltwin.reference.protocol import Options

# These want their input's channels side by side.
_IMAGE_OPS = ("convolution", "max_pool2d", "avg_pool2d")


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
        self._chains = list(chains(graph))
        self._images = {node.inputs[0] for node in graph.nodes if node.op in _IMAGE_OPS}
        # Older lavapipes read a texture up to twice as fast as a buffer.
        self._textures = self._images | {
            x[-1].output for x in self._chains if x[0].op == "convolution"
        }
        self.quickest_to_read = Placement("texture_3d") if device.is_old_lavapipe else ANYWHERE
        self._states = {
            s.name: self.constant(s.name, s.name, s.start.view, self.placement(s.name))
            for s in graph.states
        }
        self.state_uploads = list(self.pending)
        self._values: dict[str, Tensor] = {}
        self._placed: dict[str, Placed] = {}
        self._repeats, self._repeated = Repeats(), dict(self._find_repeated())

    def placement(self, name: str, default: Placement = ANYWHERE) -> Placement:
        if name in self._textures:
            default = self.quickest_to_read
        options, place = self.options, self.graph.placements.get(name, default)
        if options.storage is None and options.packed_dim is None:
            return place
        packed_dim = place.packed_dim if options.packed_dim is None else options.packed_dim
        return Placement(options.storage or place.storage, packed_dim, place.axis_map)

    def failure_number(self, message: str) -> int:
        return self.failures.setdefault(message, len(self.failures) + 1)

    def value(self, name: str, place: Placement = ANYWHERE) -> Tensor:
        if name in self._values:
            return self._values[name]
        place = self.placement(name, place)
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
        tensor, placed = self.transient(name, self.metas[name], self.placement(name), order, time)
        if placed:
            self._placed[name] = placed
        return tensor

    def _staging(self, key: Hashable, meta: Meta, use: Use) -> Tensor:
        tensor = _nothing(meta)
        buffer = self.slots.mapped(key, tensor.numel * ITEM_SIZES[meta.dtype], use)
        return Tensor.contiguous(buffer, meta.dtype, meta.shape)

    def schedule(self, metas: Metas) -> Schedule:
        self.metas, self._values, self._placed = metas, dict(self._states), {}
        self._repeats.new_shape()
        schedule = Schedule()
        for position, x in enumerate(self.graph.inputs):
            if isinstance(x, Input):
                staging = schedule.inputs[position] = self._staging(
                    x.name, metas[x.name], Use.UPLOAD
                )
                step = Step(self, x.name)
                order = channels_last(len(x.dims)) if x.name in self._images else ()
                self._values[x.name] = step.copy(staging, step.result(order))
                schedule.stages.append(Stage(x.name, self._placed.get(x.name), step.dispatches))
        for time, chain in enumerate(self._chains, 1):
            schedule.stages += self._stages(chain, time)
        end = len(self._chains) + 1
        for position, name in enumerate(self.graph.outputs):
            step = Step(self, name, time=end, site=f"output {position}")
            schedule.outputs.append(
                step.copy(self.value(name), self._staging(position, metas[name], Use.HOST))
            )
            schedule.stages.append(Stage(name, None, step.dispatches))
        schedule.commits = self._commit(end + 1)
        return schedule

    def _stages(self, chain: Sequence[Node], time: int) -> Iterator[Stage]:
        # An addend may broadcast the product to a larger shape, which no epilogue can.
        fused = len(chain) == 1 or self.metas[chain[0].output] == self.metas[chain[-1].output]
        for nodes in [chain] if fused else [[node] for node in chain]:
            result, placed, dispatches = (self._lower_once if fused else self._lower)(nodes, time)
            self._values[name := nodes[-1].output] = result
            if dispatches:
                yield Stage(name, placed, dispatches, tuple([x.output for x in nodes]))

    def _lower(self, nodes: Sequence[Node], time: int) -> Lowered:
        name = nodes[-1].output
        step = Step(self, name, nodes, time)
        result = LOWERINGS[step.node.op](step, **step.node.attrs_in(self.metas))
        if name not in self._placed and name in self.graph.placements:
            result = step.copy(result, step.result())
        return Lowered(result, self._placed.get(name), step.dispatches)

    def _lower_once(self, chain: Sequence[Node], time: int) -> Lowered:
        name, values, metas = chain[-1].output, self._values, self.metas
        if name not in self._repeated:
            return self._lower(chain, time)
        form, needs = self._repeated[name]
        key = (form, *[geometry(values[x]) if x in values else metas[x] for x in needs])
        operands = [values[x].memory for x in needs if x in values]
        lowered = self._repeats.lower(name, key, operands, lambda: self._lower(chain, time))
        for dispatch in lowered.dispatches:
            self.slots.keep(dispatch.resources, time)
        return lowered

    def _find_repeated(self) -> Iterator[tuple[str, tuple[int, list[str]]]]:
        """For each chain that is like another, a number for its form and the values it reads."""
        alike = defaultdict(list)
        for chain in self._chains:
            name, needs = chain[-1].output, [x for node in chain for x in node.needs]
            place = (self.placement(name), name in self.graph.placements)
            shared = tuple(map({x: i for i, x in enumerate(needs)}.get, needs))
            alike[tuple([x.form for x in chain]), place, shared].append((name, needs))
        for form, group in enumerate(alike.values()):
            yield from ((name, (form, needs)) for name, needs in group if len(group) > 1)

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

"""The memory that a program's runs need: how much for each tensor, and for how long."""

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from texeltwin.accelerated.kernels.tensor import Tensor, addressable
from texeltwin.accelerated.vulkan.commands import POISON
from texeltwin.accelerated.vulkan.device import Device
from texeltwin.accelerated.vulkan.limits import Limits
from texeltwin.accelerated.vulkan.memory import (
    IMAGE_FORMATS,
    ITEM_SIZES,
    Buffer,
    Heap,
    Image,
    Resource,
    Use,
)
from texeltwin.accelerated.vulkan.offsets import Lifetime
from texeltwin.reference.dtypes import Shape
from texeltwin.reference.errors import Error
from texeltwin.reference.graph import Placement
from texeltwin.reference.layout import DEFAULT_AXIS_MAP, Layout

_GUARD_BYTES = 64
_layout = functools.lru_cache(4096)(Layout)


def guarded(extent: int, limit: int) -> int:
    """An image's side with room for a guard, and not a power of two.

    Older lavapipes compile a shader again for each pattern of power-of-two sides among its images.
    """
    extent = max(extent + 1, 3)
    return min(extent + (extent & (extent - 1) == 0), limit)


def _side_limit(storage: str, limits: Limits) -> int:
    return limits.image_2d if storage == "texture_2d" else limits.image_3d


def _fits_device(storage: str, extents: Shape, limits: Limits) -> bool:
    return max(extents) <= _side_limit(storage, limits) and addressable(extents)


def choose_layout(
    sizes: Shape, dtype: str, place: Placement, order: Shape, limits: Limits
) -> Layout:
    """As `place` says, or in the next storage that can hold the tensor. `order` fills the gaps."""
    fastest = len(sizes) - 1 - order[-1] if order else 0
    if place.storage in ("texture_2d", "texture_3d") and dtype in IMAGE_FORMATS and len(sizes) <= 4:
        packed_dim = fastest % 3 if place.packed_dim is None else place.packed_dim
        extents = _layout(sizes, packed_dim, "texture_3d", place.axis_map).image_extents
        for storage in (place.storage, "texture_3d")[extents[2] > 1 :]:
            if _fits_device(storage, extents, limits):
                return _layout(sizes, packed_dim, storage, place.axis_map)
    if place.packed_dim is None:
        return _layout(sizes, fastest, "buffer", DEFAULT_AXIS_MAP, order)
    return _layout(sizes, place.packed_dim, "buffer")


class Placed(NamedTuple):
    """A tensor that fills its resource from the start, so that a layout describes it."""

    tensor: Tensor
    layout: Layout
    resource: Resource


class _Slot(NamedTuple):
    resource: Resource
    layout: Layout
    # The extents that it has room for, without guards.
    capacity: Shape


class Slots:
    """Each key keeps one resource for all shapes, and a smaller tensor is a virtual resize of it.

    Sizes are first asked for at their bounds. If some later shape needs more room or a longer
    life, as a slice by a symbolic integer can, `stale` says that memory must be allocated again.
    """

    def __init__(self, device: Device, limits: Limits, guards: bool) -> None:
        self._device, self._limits, self._guards = device, limits, guards
        self._slots: dict[Hashable, _Slot] = {}
        self._mapped: dict[Use, dict[Hashable, Buffer]] = {Use.UPLOAD: {}, Use.HOST: {}}
        self._lifetimes: dict[Resource, Lifetime] = {}
        self.heaps: dict[Use, Heap] = {}
        self.stale = False

    def _resource(self, storage: str, dtype: str, extents: Shape) -> Resource:
        if storage == "buffer":
            return Buffer(extents[0] * ITEM_SIZES[dtype] + _GUARD_BYTES * self._guards)
        if self._guards:
            limit = _side_limit(storage, self._device.limits)
            sides = [guarded(extent, limit) for extent in extents]
            if addressable(tuple(sides)):
                extents = (sides[0], sides[1], sides[2] if storage == "texture_3d" else 1)
        return Image(storage, dtype, extents, self._limits.stores_as_bits(dtype))

    def lasting(self, sizes: Shape, dtype: str, place: Placement, order: Shape = ()) -> Placed:
        """A tensor outside the shared memory, for the caller to put in a heap."""
        layout = choose_layout(sizes, dtype, place, order, self._limits)
        resource = self._resource(layout.storage, dtype, layout.extents)
        return Placed(Tensor.of(resource, dtype, layout), layout, resource)

    def tensor(
        self, key: Hashable, sizes: Shape, dtype: str, place: Placement, order: Shape
    ) -> Placed:
        slot = self._slots.get(key)
        layout = slot and _resized(slot.layout, sizes, slot.capacity)
        if slot is None or layout is None:
            layout = choose_layout(sizes, dtype, place, order, self._limits)
            capacity = layout.extents
            if slot and slot.layout.storage == layout.storage:
                both = tuple(map(max, capacity, slot.capacity))
                if not layout.is_texture or _fits_device(layout.storage, both, self._limits):
                    capacity = both
            resource = self._resource(layout.storage, dtype, capacity)
            if slot and slot.resource in self._lifetimes:
                self._lifetimes[resource] = self._lifetimes.pop(slot.resource)
            self._lifetimes.setdefault(resource, (2**31, -1))
            slot = self._slots[key] = _Slot(resource, layout, capacity)
            self.stale = True
        return Placed(Tensor.of(slot.resource, dtype, layout), layout, slot.resource)

    def mapped(self, key: Hashable, nbytes: int, use: Use) -> Buffer:
        """A buffer that the host can see."""
        buffer = self._mapped[use].get(key)
        if buffer is None or buffer.nbytes < nbytes:
            buffer = self._mapped[use][key] = Buffer(nbytes)
            self.stale = True
        return buffer

    def keep(self, resources: Iterable[Any], step: int) -> None:
        """Note that these are in use at a step. Any that are not in shared memory are ignored."""
        for resource in resources:
            life = self._lifetimes.get(resource)
            if life and not life[0] <= step <= life[1]:
                self._lifetimes[resource] = (min(life[0], step), max(life[1], step))
                self.stale = True

    @property
    def shared(self) -> Iterable[Resource]:
        return self._lifetimes.keys()

    @property
    def peak_bytes(self) -> int:
        """The most that the tensors in shared memory hold at any one step."""
        changes: Counter[int] = Counter()
        for resource, (first, last) in self._lifetimes.items():
            if first <= last:
                changes.update({first: resource.nbytes, last + 1: -resource.nbytes})
        return max(itertools.accumulate(changes[step] for step in sorted(changes)), default=0)

    def allocate(self) -> None:
        """Give every slot its memory. Commands recorded before this are void."""
        self.close()
        self.heaps[Use.DEVICE] = Heap(self._device, Use.DEVICE, list(self.shared), self._lifetimes)
        for use, buffers in self._mapped.items():
            self.heaps[use] = Heap(self._device, use, list(buffers.values()))
            for buffer in buffers.values() if self._guards else ():
                buffer.mapped[:] = POISON
        self.stale = False

    def close(self) -> None:
        while self.heaps:
            self.heaps.popitem()[1].close()


def _resized(layout: Layout, sizes: Shape, capacity: Shape) -> Layout | None:
    if sizes == layout.sizes:
        return layout
    try:
        return _layout(
            sizes, layout.packed_dim, layout.storage, layout.axis_map, layout.dim_order, capacity
        )
    except Error:
        return None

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
from texeltwin.reference.graph import Placement, check_limits
from texeltwin.reference.layout import DEFAULT_AXIS_MAP, MAX_TEXTURE_RANK, Layout
from texeltwin.reference.op import Meta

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
    sizes: Shape, dtype: str, placement: Placement, order: Shape, limits: Limits
) -> Layout:
    """The layout that `placement` asks for, or else one in the next storage that can hold it.

    The dim order `order` decides whatever `placement` leaves open.
    """
    fastest = len(sizes) - 1 - order[-1] if order else 0
    fits_texture = dtype in IMAGE_FORMATS and len(sizes) <= MAX_TEXTURE_RANK
    if placement.storage in ("texture_2d", "texture_3d") and fits_texture:
        packed_dim = fastest % 3 if placement.packed_dim is None else placement.packed_dim
        extents = _layout(sizes, packed_dim, "texture_3d", placement.axis_map).image_extents
        for storage in (placement.storage, "texture_3d")[extents[2] > 1 :]:
            if _fits_device(storage, extents, limits):
                return _layout(sizes, packed_dim, storage, placement.axis_map)
    if placement.packed_dim is None:
        return _layout(sizes, fastest, "buffer", DEFAULT_AXIS_MAP, order)
    return _layout(sizes, placement.packed_dim, "buffer")


class Stored(NamedTuple):
    """A tensor that fills its resource from the start, so that a layout describes it."""

    tensor: Tensor
    layout: Layout
    resource: Resource


class _Slot(NamedTuple):
    resource: Resource
    layout: Layout
    # The extents that it has room for, without guards.
    capacity: Shape


class MemoryPlan:
    """Keeps one resource for each key, at all shapes. A smaller tensor uses a part of it.

    The largest shapes are asked for first. If a later shape needs more room or a longer life, as a
    slice by a symbolic integer can, `stale` says that memory must be allocated again.
    With `guards`, each resource has room after its tensor, where a stray write will show.
    """

    def __init__(self, device: Device, limits: Limits, guards: bool) -> None:
        self._device, self.limits, self._guards = device, limits, guards
        self._slots: dict[Hashable, _Slot] = {}
        self._mapped: dict[Use, dict[Hashable, Buffer]] = {Use.UPLOAD: {}, Use.HOST: {}}
        self._lifetimes: dict[Resource, Lifetime] = {}
        self.heaps: dict[Use, Heap] = {}
        self.stale = False

    def _resource(self, storage: str, dtype: str, extents: Shape) -> Resource:
        if storage == "buffer":
            return Buffer(extents[0] * ITEM_SIZES[dtype] + (_GUARD_BYTES if self._guards else 0))
        if self._guards:
            limit = _side_limit(storage, self._device.limits)
            sides = [guarded(extent, limit) for extent in extents]
            if addressable(tuple(sides)):
                extents = (sides[0], sides[1], sides[2] if storage == "texture_3d" else 1)
        return Image(storage, dtype, extents, self.limits.stores_as_bits(dtype))

    def persistent(self, sizes: Shape, dtype: str, placement: Placement) -> Stored:
        """A tensor that lasts between runs. The caller puts its resource in a heap."""
        layout = choose_layout(sizes, dtype, placement, (), self.limits)
        resource = self._resource(layout.storage, dtype, layout.extents)
        return Stored(Tensor.of(resource, dtype, layout), layout, resource)

    def transient(self, key: Hashable, meta: Meta, placement: Placement, order: Shape) -> Stored:
        """A tensor that shares its memory with others, outside the times given to `keep_alive`."""
        check_limits(meta)
        (sizes, dtype), slot = meta, self._slots.get(key)
        layout = slot and _resized(slot.layout, sizes, slot.capacity)
        if slot is None or layout is None:
            layout = choose_layout(sizes, dtype, placement, order, self.limits)
            capacity = layout.extents
            if slot and slot.layout.storage == layout.storage:
                both = tuple(map(max, capacity, slot.capacity))
                if not layout.is_texture or _fits_device(layout.storage, both, self.limits):
                    capacity = both
            resource = self._resource(layout.storage, dtype, capacity)
            if slot and slot.resource in self._lifetimes:
                self._lifetimes[resource] = self._lifetimes.pop(slot.resource)
            self._lifetimes.setdefault(resource, (2**31, -1))
            slot = self._slots[key] = _Slot(resource, layout, capacity)
            self.stale = True
        return Stored(Tensor.of(slot.resource, dtype, layout), layout, slot.resource)

    def mapped(self, key: Hashable, nbytes: int, use: Use) -> Buffer:
        """A buffer that the host can see."""
        buffer = self._mapped[use].get(key)
        if buffer is None or buffer.nbytes < nbytes:
            buffer = self._mapped[use][key] = Buffer(nbytes)
            self.stale = True
        return buffer

    def status(self) -> Buffer:
        """The word in which shaders report bad data."""
        return self.mapped("status", 4, Use.HOST)

    def keep_alive(self, resources: Iterable[Any], time: int) -> None:
        """Note that these resources are in use at a time. Only transient ones are affected."""
        for resource in resources:
            life = self._lifetimes.get(resource)
            if life and not life[0] <= time <= life[1]:
                self._lifetimes[resource] = (min(life[0], time), max(life[1], time))
                self.stale = True

    @property
    def transients(self) -> Iterable[Resource]:
        return self._lifetimes.keys()

    @property
    def peak_bytes(self) -> int:
        """The most that the transient tensors hold at any one time."""
        changes: Counter[int] = Counter()
        for resource, (first, last) in self._lifetimes.items():
            if first <= last:
                changes.update({first: resource.nbytes, last + 1: -resource.nbytes})
        return max(itertools.accumulate(changes[time] for time in sorted(changes)), default=0)

    def allocate(self) -> None:
        """Give every slot its memory. Commands recorded before this become invalid."""
        self.close()
        self.heaps[Use.DEVICE] = Heap(
            self._device, Use.DEVICE, list(self.transients), self._lifetimes
        )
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

"""Descriptor sets, and dummy descriptors for the bindings that a dispatch does not use."""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, closing
from typing import Any

from texeltwin.accelerated.vulkan.api import NULL, check, create, ffi, new, vk
from texeltwin.accelerated.vulkan.commands import Commands, Queue
from texeltwin.accelerated.vulkan.device import Device
from texeltwin.accelerated.vulkan.memory import IMAGE_FORMATS, Buffer, Heap, Image, Use
from texeltwin.accelerated.vulkan.pipeline import Pipeline

_DESCRIPTOR_TYPES = (
    vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER,
    vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
    vk.VK_DESCRIPTOR_TYPE_STORAGE_IMAGE,
    vk.VK_DESCRIPTOR_TYPE_SAMPLED_IMAGE,
    vk.VK_DESCRIPTOR_TYPE_COMBINED_IMAGE_SAMPLER,
)
# A binding signature: a pipeline, and whatever else decides the contents of its descriptor set.
Key = tuple[Pipeline, *tuple[Hashable, ...]]


class DescriptorSets:
    """A cache of descriptor sets. A resize changes no resource, so shapes mostly share them."""

    def __init__(self, device: Device) -> None:
        self._device = device.handle
        self._pools: list[Any] = []
        self._sets: dict[Key, Any] = {}

    def get(self, keys: Sequence[Key], descriptors: Callable[[int], bytes]) -> list[Any]:
        """A pointer to the set for each key. `descriptors(i)` packs the contents of the i-th."""
        missing = [i for i, key in enumerate(keys) if key not in self._sets]
        for i, handle in zip(missing, self._allocate([keys[i][0] for i in missing])):
            data = ffi.from_buffer(descriptors(i))
            vk.vkUpdateDescriptorSetWithTemplate(self._device, handle, keys[i][0].template, data)
            self._sets[keys[i]] = ffi.new("VkDescriptorSet*", handle)
        return [self._sets[key] for key in keys]

    def _allocate(self, pipelines: Sequence[Pipeline]) -> list[Any]:
        if not (count := len(pipelines)):
            return []
        most = sum(pipeline.descriptors for pipeline in pipelines)
        sizes = [(kind, most) for kind in _DESCRIPTOR_TYPES]
        pool = create("DescriptorPool", self._device, maxSets=count, pPoolSizes=sizes)
        self._pools.append(pool)
        layouts = [x.set_layout for x in pipelines]
        info = new("DescriptorSetAllocateInfo", descriptorPool=pool, pSetLayouts=layouts)
        sets = ffi.new("VkDescriptorSet[]", count)
        check(vk.vkAllocateDescriptorSets(self._device, info, sets), "vkAllocateDescriptorSets")
        return list(sets)

    def close(self) -> None:
        """Free every set, as is needed once resources have moved. The cache stays usable."""
        self._sets.clear()
        while self._pools:
            vk.vkDestroyDescriptorPool(self._device, self._pools.pop(), NULL)


class DummyDescriptors:
    """Tiny resources, to bind for the storages that a generic kernel declares and does not use.

    Validation takes every writable binding as written, so no two outputs share a dummy.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._heaps = ExitStack()
        self.close = self._heaps.close
        self._known: dict[tuple[str, int, bool], dict[str, bytes]] = {}

    def get(self, dtype: str, serial: int, as_bits: bool) -> dict[str, bytes]:
        """A descriptor for each storage. Each `serial` has resources of its own."""
        if (key := (dtype, serial, as_bits)) not in self._known:
            with self._lock:
                self._known[key] = self._make(dtype, as_bits)
        return self._known[key]

    def _make(self, dtype: str, as_bits: bool) -> dict[str, bytes]:
        buffer = Buffer(1)
        # See `guarded` in memory_plan.py for why no side is a power of two.
        extents = {"texture_3d": (3, 3, 3), "texture_2d": (3, 3, 1)}
        images = [Image(x, dtype, extents[x], as_bits) for x in extents if dtype in IMAGE_FORMATS]
        self._heaps.callback(Heap(self._device, Use.DEVICE, [buffer, *images]).close)
        with closing(Queue(self._device)) as queue:
            commands = Commands(queue)
            commands.barrier(images)
            commands.run()
        return {"buffer": buffer.descriptors(buffer.nbytes)} | {
            x.storage: x.descriptor(as_bits) for x in images
        }

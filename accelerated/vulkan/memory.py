"""Buffers and images, and the allocations that they share."""

import struct
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np

from texeltwin.accelerated.vulkan.api import NULL, address_of, check, create, fetch, ffi, new, vk
from texeltwin.accelerated.vulkan.device import Device
from texeltwin.accelerated.vulkan.offsets import Lifetime, arrange
from texeltwin.reference.dtypes import DTYPES, Array, Shape
from texeltwin.reference.errors import DeviceError, LimitError
from texeltwin.reference.layout import round_up

ITEM_SIZES = {dtype: np.dtype(dtype).itemsize for dtype in DTYPES}
# No format has four 64-bit lanes that every device can store to, so int64 lives in buffers.
IMAGE_FORMATS = {
    "float32": vk.VK_FORMAT_R32G32B32A32_SFLOAT,
    "float16": vk.VK_FORMAT_R16G16B16A16_SFLOAT,
    "int32": vk.VK_FORMAT_R32G32B32A32_SINT,
    "int16": vk.VK_FORMAT_R16G16B16A16_SINT,
    "int8": vk.VK_FORMAT_R8G8B8A8_SINT,
    "uint8": vk.VK_FORMAT_R8G8B8A8_UINT,
    "bool": vk.VK_FORMAT_R8G8B8A8_UINT,
}
WHOLE_IMAGE = (vk.VK_IMAGE_ASPECT_COLOR_BIT, 0, 1, 0, 1)
# No device asks for a coarser alignment of a buffer descriptor.
ALIGNMENT = 256
_BUFFER_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_IMAGE_USAGE = (
    vk.VK_IMAGE_USAGE_STORAGE_BIT
    | vk.VK_IMAGE_USAGE_SAMPLED_BIT
    | vk.VK_IMAGE_USAGE_TRANSFER_SRC_BIT
    | vk.VK_IMAGE_USAGE_TRANSFER_DST_BIT
)
_HOST = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT

# An allocation, and a range of its bytes.
Region = tuple[int, int, int]
# VkDescriptorBufferInfo and VkDescriptorImageInfo both have this size and form.
pack_descriptor = struct.Struct("3Q").pack


class Use(Enum):
    """What a heap is for, as the memory properties that it requires and those that it prefers."""

    DEVICE = (0, vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT)
    UPLOAD = (_HOST, vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT)
    HOST = (_HOST, vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT)


class Buffer:
    """A range of a heap's one VkBuffer. It has no memory until a heap takes it."""

    storage = "buffer"
    handle: Any
    # The handle as an integer, for descriptors.
    address: int
    offset: int
    region: Region
    # Its bytes, in a heap that the host can see.
    mapped: Array

    def __init__(self, nbytes: int) -> None:
        # Shaders read whole texels, which in int64 have 32 bytes.
        self.nbytes = round_up(max(nbytes, 1), 32)

    def descriptors(self, page_bytes: int) -> bytes:
        """One descriptor for each page, since a buffer may be longer than one can reach."""
        if self.nbytes <= page_bytes:
            return pack_descriptor(self.address, self.offset, self.nbytes)
        return b"".join(
            pack_descriptor(self.address, self.offset + start, min(page_bytes, self.nbytes - start))
            for start in range(0, self.nbytes, page_bytes)
        )


class Image:
    """A 2-D or 3-D image of four-lane texels, always in the general layout.

    With `as_bits`, an fp16 image has a second view, of integers, through which it is written.
    """

    handle: Any = None
    region: Region

    def __init__(self, storage: str, dtype: str, extents: Shape, as_bits: bool = False) -> None:
        self.storage, self.dtype, self._as_bits = storage, dtype, as_bits
        self._views: list[Any] = []
        self.extents = tuple(max(extent, 1) for extent in extents)
        self.nbytes = self.extents[0] * self.extents[1] * self.extents[2] * 4 * ITEM_SIZES[dtype]

    @classmethod
    def wrap(cls, device: Device, handle: Any, storage: str, dtype: str, extents: Shape) -> "Image":
        """A caller's VkImage, with sampled and storage usage. `release` leaves it as it is."""
        image = cls(storage, dtype, extents)
        image.handle = handle
        image.attach(device, (address_of(handle), 0, 1))
        return image

    def create(self, device: Device) -> Any:
        """Make the VkImage, and give its memory requirements."""
        self.handle = create(
            "Image",
            device.handle,
            flags=vk.VK_IMAGE_CREATE_MUTABLE_FORMAT_BIT if self._as_bits else 0,
            imageType=vk.VK_IMAGE_TYPE_2D if self.storage == "texture_2d" else vk.VK_IMAGE_TYPE_3D,
            format=IMAGE_FORMATS[self.dtype],
            extent=self.extents,
            mipLevels=1,
            arrayLayers=1,
            samples=vk.VK_SAMPLE_COUNT_1_BIT,
            usage=_IMAGE_USAGE,
        )
        return fetch("vkGetImageMemoryRequirements", device.handle, self.handle)

    def attach(self, device: Device, region: Region) -> None:
        flat, formats = self.storage == "texture_2d", [IMAGE_FORMATS[self.dtype]]
        if self._as_bits:
            formats.append(vk.VK_FORMAT_R16G16B16A16_UINT)
        for view_format in formats:
            view = create(
                "ImageView",
                device.handle,
                image=self.handle,
                viewType=vk.VK_IMAGE_VIEW_TYPE_2D if flat else vk.VK_IMAGE_VIEW_TYPE_3D,
                format=view_format,
                subresourceRange=WHOLE_IMAGE,
            )
            self._views.append(view)
        self.region = region

    def descriptor(self, writable: bool, sampler: int = 0) -> bytes:
        view = self._views[-1 if writable else 0]
        return pack_descriptor(sampler, address_of(view), vk.VK_IMAGE_LAYOUT_GENERAL)

    def release(self, device: Device) -> None:
        while self._views:
            vk.vkDestroyImageView(device.handle, self._views.pop(), NULL)


Resource = Buffer | Image


class Heap:
    """Memory for these resources. With `lifetimes`, those that never meet may share bytes.

    It is one allocation, unless that would be larger than the device allows.
    """

    def __init__(
        self,
        device: Device,
        use: Use,
        resources: Sequence[Resource],
        lifetimes: Mapping[Resource, Lifetime] | None = None,
    ) -> None:
        self._device, self._use = device, use
        self._images: list[Image] = []
        self._buffers: list[Any] = []
        self._memories: list[Any] = []
        self._memory_types = -1
        self.nbytes = 0
        try:
            needs = {x: self._needs(x) for x in resources}
            while needs:
                offsets = arrange(
                    [*needs.values()], [lifetimes[x] for x in needs] if lifetimes else None
                )
                # A resource that is too large by itself is tried alone, since that may work.
                room = device.limits.allocation_bytes
                fitting = [
                    (x, at) for x, at in zip(needs, offsets) if at + needs[x][0] <= room or not at
                ]
                self._fill({x: (at, at + needs.pop(x)[0]) for x, at in fitting})
        except BaseException:
            self.close()
            raise

    def _needs(self, resource: Resource) -> tuple[int, int]:
        """The size and alignment that a resource needs. This creates an image's handle."""
        if isinstance(resource, Buffer):
            return resource.nbytes, ALIGNMENT
        # A buffer and an image that share a page of this size would alias.
        page = max(ALIGNMENT, self._device.properties.bufferImageGranularity)
        wanted = resource.create(self._device)
        self._images.append(resource)
        self._memory_types &= wanted.memoryTypeBits
        return round_up(wanted.size, page), max(wanted.alignment, page)

    def _fill(self, ranges: Mapping[Resource, tuple[int, int]]) -> None:
        """Make one allocation, with these resources in it."""
        device, mapped = self._device, self._allocate(max(end for _, end in ranges.values()))
        memory, buffer = self._memories[-1], self._buffers[-1]
        key, address = address_of(memory), address_of(buffer)
        for resource, (start, end) in ranges.items():
            if isinstance(resource, Image):
                bound = vk.vkBindImageMemory(device.handle, resource.handle, memory, start)
                check(bound, "vkBindImageMemory")
                resource.attach(device, (key, start, end))
                continue
            resource.handle, resource.address, resource.offset = buffer, address, start
            resource.region = (key, start, end)
            if mapped is not None:
                resource.mapped = mapped[start:end]

    def _allocate(self, nbytes: int) -> Array | None:
        device, most = self._device.handle, self._device.limits.allocation_bytes
        try:
            self._buffers.append(create("Buffer", device, size=nbytes, usage=_BUFFER_USAGE))
            self._memories.append(memory := self._memory_for(self._buffers[-1]))
        except DeviceError:
            if nbytes <= most:
                raise
            raise LimitError(
                f"a tensor needs {nbytes} bytes, and the device allocates {most} at a time"
            ) from None
        check(vk.vkBindBufferMemory(device, self._buffers[-1], memory, 0), "vkBindBufferMemory")
        self.nbytes += nbytes
        if self._use is Use.DEVICE:
            return None
        pointer = fetch("vkMapMemory", device, memory, 0, nbytes, 0)
        return np.frombuffer(ffi.buffer(pointer[0], nbytes), np.uint8)

    def _memory_for(self, buffer: Any) -> Any:
        device, memory = self._device, ffi.new("VkDeviceMemory*")
        needs = fetch("vkGetBufferMemoryRequirements", device.handle, buffer)
        allowed = self._memory_types & needs.memoryTypeBits
        # A preferred type may be a small window onto device memory, and full.
        for index in device.memory_types(allowed, *self._use.value):
            info = new("MemoryAllocateInfo", allocationSize=needs.size, memoryTypeIndex=index)
            if (result := vk.vkAllocateMemory(device.handle, info, NULL, memory)) == vk.VK_SUCCESS:
                break
        check(result, f"allocating {needs.size} bytes")
        return memory[0]

    def close(self) -> None:
        device = self._device.handle
        while self._images:
            image = self._images.pop()
            image.release(self._device)
            vk.vkDestroyImage(device, image.handle, NULL)
        while self._buffers:
            vk.vkDestroyBuffer(device, self._buffers.pop(), NULL)
        while self._memories:
            vk.vkFreeMemory(device, self._memories.pop(), NULL)

"""Buffers and images, and the allocations that they share."""

import struct
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np

from texeltwin.accelerated.device import Device
from texeltwin.accelerated.offsets import Lifetime, arrange
from texeltwin.accelerated.vk import NULL, check, create, ffi, new, number, vk
from texeltwin.reference.dtypes import DTYPES, Array, Shape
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
    """The memory properties that are required, and those preferred."""

    DEVICE = (0, vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT)
    UPLOAD = (_HOST, vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT)
    HOST = (_HOST, vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT)


class Buffer:
    """A range of a heap's one VkBuffer. It has no memory until a heap takes it."""

    storage = "buffer"
    handle: Any
    # The handle as an integer, for descriptors.
    number: int
    offset: int
    region: Region
    # Its bytes, in a heap that the host can see.
    mapped: Array

    def __init__(self, nbytes: int) -> None:
        # Shaders read whole texels, which in int64 have 32 bytes.
        self.nbytes = round_up(max(nbytes, 1), 32)

    def descriptors(self, page_bytes: int) -> bytes:
        """One for each page: a buffer may be longer than a descriptor can reach."""
        handle, starts = self.number, range(0, self.nbytes, page_bytes)
        if len(starts) == 1:
            return pack_descriptor(handle, self.offset, self.nbytes)
        return b"".join(
            [
                pack_descriptor(handle, self.offset + x, min(page_bytes, self.nbytes - x))
                for x in starts
            ]
        )


class Image:
    """A 2-D or 3-D image of four-lane texels, always in the general layout."""

    handle: Any = None
    view: Any = None
    region: Region
    descriptor: bytes

    def __init__(self, storage: str, dtype: str, extents: Shape) -> None:
        self.storage, self.dtype = storage, dtype
        self.extents = tuple(max(extent, 1) for extent in extents)
        self.nbytes = self.extents[0] * self.extents[1] * self.extents[2] * 4 * ITEM_SIZES[dtype]

    @classmethod
    def wrap(cls, device: Device, handle: Any, storage: str, dtype: str, extents: Shape) -> "Image":
        """A caller's VkImage, with sampled and storage usage. `release` leaves it as it is."""
        image = cls(storage, dtype, extents)
        image.handle = handle
        image.attach(device, (number(handle), 0, 1))
        return image

    def create(self, device: Device) -> Any:
        """Make the VkImage, and give its memory requirements."""
        self.handle = create(
            "Image",
            device.handle,
            imageType=vk.VK_IMAGE_TYPE_2D if self.storage == "texture_2d" else vk.VK_IMAGE_TYPE_3D,
            format=IMAGE_FORMATS[self.dtype],
            extent=self.extents,
            mipLevels=1,
            arrayLayers=1,
            samples=vk.VK_SAMPLE_COUNT_1_BIT,
            usage=_IMAGE_USAGE,
        )
        needs = ffi.new("VkMemoryRequirements*")
        vk.vkGetImageMemoryRequirements(device.handle, self.handle, needs)
        return needs

    def attach(self, device: Device, region: Region) -> None:
        flat = self.storage == "texture_2d"
        self.view = create(
            "ImageView",
            device.handle,
            image=self.handle,
            viewType=vk.VK_IMAGE_VIEW_TYPE_2D if flat else vk.VK_IMAGE_VIEW_TYPE_3D,
            format=IMAGE_FORMATS[self.dtype],
            subresourceRange=WHOLE_IMAGE,
        )
        self.region = region
        self.descriptor = pack_descriptor(0, number(self.view), vk.VK_IMAGE_LAYOUT_GENERAL)

    def release(self, device: Device) -> None:
        vk.vkDestroyImageView(device.handle, self.view or NULL, NULL)
        self.view = None


Resource = Buffer | Image


class Heap:
    """One allocation, holding these resources. With `lifetimes`, they share its bytes."""

    def __init__(
        self,
        device: Device,
        use: Use,
        resources: Sequence[Resource],
        lifetimes: Mapping[Resource, Lifetime] | None = None,
    ) -> None:
        self._device = device
        self._images: list[Image] = []
        self._buffer = self._memory = NULL
        self.nbytes = 0
        try:
            if resources:
                self._fill(use, resources, lifetimes)
        except BaseException:
            self.close()
            raise

    def _fill(
        self, use: Use, resources: Sequence[Resource], lifetimes: Mapping[Resource, Lifetime] | None
    ) -> None:
        device, allowed, needs = self._device, -1, []
        # A buffer and an image that share a page of this size would alias.
        page = max(ALIGNMENT, device.properties.bufferImageGranularity)
        for resource in resources:
            if isinstance(resource, Buffer):
                needs.append((resource.nbytes, ALIGNMENT))
                continue
            wanted = resource.create(device)
            self._images.append(resource)
            needs.append((round_up(wanted.size, page), max(wanted.alignment, page)))
            allowed &= wanted.memoryTypeBits
        offsets = arrange(needs, [lifetimes[x] for x in resources] if lifetimes else None)
        self.nbytes = max(offset + size for offset, (size, _) in zip(offsets, needs))
        mapped = self._allocate(use, allowed)
        key, buffer = number(self._memory), number(self._buffer)
        for resource, offset, (size, _) in zip(resources, offsets, needs):
            if isinstance(resource, Image):
                bound = vk.vkBindImageMemory(device.handle, resource.handle, self._memory, offset)
                check(bound, "vkBindImageMemory")
                resource.attach(device, (key, offset, offset + size))
                continue
            resource.handle, resource.number, resource.offset = self._buffer, buffer, offset
            resource.region = (key, offset, offset + size)
            if mapped is not None:
                resource.mapped = mapped[offset : offset + size]

    def _allocate(self, use: Use, allowed: int) -> Array | None:
        device = self._device.handle
        self._buffer = create("Buffer", device, size=self.nbytes, usage=_BUFFER_USAGE)
        needs, memory = ffi.new("VkMemoryRequirements*"), ffi.new("VkDeviceMemory*")
        vk.vkGetBufferMemoryRequirements(device, self._buffer, needs)
        # A preferred type may be a small window onto device memory, and full.
        for index in self._device.memory_types(allowed & needs.memoryTypeBits, *use.value):
            info = new("MemoryAllocateInfo", allocationSize=needs.size, memoryTypeIndex=index)
            if (result := vk.vkAllocateMemory(device, info, NULL, memory)) == vk.VK_SUCCESS:
                break
        check(result, f"allocating {needs.size} bytes")
        self._memory = memory[0]
        check(vk.vkBindBufferMemory(device, self._buffer, self._memory, 0), "vkBindBufferMemory")
        if use is Use.DEVICE:
            return None
        pointer = ffi.new("void**")
        check(vk.vkMapMemory(device, self._memory, 0, self.nbytes, 0, pointer), "vkMapMemory")
        return np.frombuffer(ffi.buffer(pointer[0], self.nbytes), np.uint8)

    def close(self) -> None:
        device = self._device.handle
        while self._images:
            image = self._images.pop()
            image.release(self._device)
            vk.vkDestroyImage(device, image.handle, NULL)
        vk.vkDestroyBuffer(device, self._buffer, NULL)
        vk.vkFreeMemory(device, self._memory, NULL)
        self._buffer = self._memory = NULL

"""Command buffers, with a barrier wherever two commands meet in the same memory."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

from texeltwin.accelerated.vulkan.api import NULL, check, create, fetch, ffi, new, vk
from texeltwin.accelerated.vulkan.device import Device
from texeltwin.accelerated.vulkan.memory import WHOLE_IMAGE, Buffer, Image, Region, Resource
from texeltwin.accelerated.vulkan.pipeline import Pipeline
from texeltwin.reference.dtypes import Array
from texeltwin.reference.protocol import Command, Hazard

# The byte that fills memory which must not be read. It makes a NaN in fp32 and in fp16.
POISON = 0xFF
_COMPUTE_STAGE = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
_ALL_STAGES = _COMPUTE_STAGE | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_SHADER_ACCESS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
_WRITES = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_ALL_ACCESS = _SHADER_ACCESS | _WRITES | vk.VK_ACCESS_TRANSFER_READ_BIT
_BETWEEN_SHADERS = new(
    "MemoryBarrier", srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT, dstAccessMask=_SHADER_ACCESS
)
_BETWEEN_ALL = new("MemoryBarrier", srcAccessMask=_WRITES, dstAccessMask=_ALL_ACCESS)
_AT_END = new(
    "MemoryBarrier", srcAccessMask=_WRITES, dstAccessMask=_ALL_ACCESS | vk.VK_ACCESS_HOST_READ_BIT
)
_BEGIN = new("CommandBufferBeginInfo")
_BIND_POINT = vk.VK_PIPELINE_BIND_POINT_COMPUTE
_GENERAL = vk.VK_IMAGE_LAYOUT_GENERAL
_ONE_LAYER = (vk.VK_IMAGE_ASPECT_COLOR_BIT, 0, 0, 1)
# A barrier at least this often keeps the search for overlaps from growing with the graph.
_MAX_PENDING = 128
Grid = tuple[int, int]


class ReadyDispatch(NamedTuple):
    """A dispatch with its pipeline and descriptor set, ready to record."""

    shader: str
    pipeline: Pipeline
    descriptor_set: Any
    grid: Grid
    reads: Sequence[Resource]
    writes: Sequence[Resource]
    # Workgroups along z.
    depth: int = 1
    # A byte of mapped memory in which a checked kernel sets a bit for each Hazard.
    flags: Array | None = None


def hazards_of(dispatches: Iterable[ReadyDispatch]) -> Hazard:
    """The hazards that these dispatches reported when they ran."""
    found = 0
    for x in dispatches:
        found |= 0 if x.flags is None else int(x.flags[0])
    return Hazard(found)


def _regions(resources: Iterable[Resource]) -> tuple[Region, ...]:
    return tuple([x.region for x in resources])


def _overlap(regions: Iterable[Region], pending: Sequence[Region]) -> bool:
    for memory, start, end in regions:
        for other, other_start, other_end in pending:
            if memory == other and start < other_end and other_start < end:
                return True
    return False


class Queue:
    """A command pool and a fence. Each program has its own, so that threads share neither."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.pool = create("CommandPool", device.handle, queueFamilyIndex=device.family)
        self.fence = ffi.new("VkFence*", create("Fence", device.handle))

    def close(self) -> None:
        vk.vkDestroyCommandPool(self.device.handle, self.pool, NULL)
        vk.vkDestroyFence(self.device.handle, self.fence[0], NULL)


class Commands:
    """A command buffer. Record into it, and then `run` it any number of times.

    Each of the `fresh` images has undefined contents at the start, because it is new or shares its
    memory, and so takes the general layout just before it is first written.
    """

    def __init__(
        self, queue: Queue, fresh: Iterable[Resource] = (), transfers: bool = False
    ) -> None:
        self._queue = queue
        self._fresh = {x for x in fresh if isinstance(x, Image)}
        self._stages, self._between = (
            (_ALL_STAGES, _BETWEEN_ALL) if transfers else (_COMPUTE_STAGE, _BETWEEN_SHADERS)
        )
        self._reads: list[Region] = []
        self._writes: list[Region] = []
        self._submission = None
        # What was recorded: each dispatch, and for each barrier the images whose layout it changed.
        self._script: list[ReadyDispatch | Sequence[Image]] = []
        self._grids: list[Grid] = []
        info = new("CommandBufferAllocateInfo", commandPool=queue.pool, commandBufferCount=1)
        self._handles = fetch("vkAllocateCommandBuffers", queue.device.handle, info)
        self.handle = self._handles[0]
        check(vk.vkBeginCommandBuffer(self.handle, _BEGIN), "vkBeginCommandBuffer")

    def barrier(self, images: Sequence[Image] = ()) -> None:
        """Wait for all earlier commands, and move `images` to the general layout."""
        self._barrier(images)
        self._reads, self._writes = [], []
        self._script.append(images)

    def _barrier(self, images: Sequence[Image]) -> None:
        moves = self._moves(images) if images else NULL
        stages, memory = self._stages, self._between
        vk.vkCmdPipelineBarrier(
            self.handle, stages, stages, 0, 1, memory, 0, NULL, len(images), moves
        )

    def _moves(self, images: Sequence[Image]) -> Any:
        moves = [
            new(
                "ImageMemoryBarrier",
                srcAccessMask=self._between.srcAccessMask,
                dstAccessMask=self._between.dstAccessMask,
                newLayout=_GENERAL,
                image=image.handle,
                subresourceRange=WHOLE_IMAGE,
            )
            for image in images
        ]
        return ffi.new("VkImageMemoryBarrier[]", [x[0] for x in moves])

    def discard(self, resources: Iterable[Resource]) -> None:
        """Make these resources ready for writing, with one barrier. Their contents are lost."""
        if images := [x for x in resources if isinstance(x, Image)]:
            self.barrier(images)

    def poison(self, source: Buffer, targets: Iterable[Resource]) -> None:
        """Fill each target with POISON, by way of a mapped buffer that is as large as any."""
        source.mapped[:] = POISON
        for target in targets:
            self.copy(source, target)

    def _touch(self, reads: Sequence[Resource], writes: Sequence[Resource]) -> None:
        """Note the next command's accesses, after a barrier if they conflict with earlier ones."""
        read, written = _regions(reads), _regions(writes)
        fresh = [x for x in writes if isinstance(x, Image) and x in self._fresh]
        if (
            fresh
            or len(self._reads) + len(self._writes) > _MAX_PENDING
            or _overlap(read + written, self._writes)
            or _overlap(written, self._reads)
        ):
            self.barrier(fresh)
            self._fresh.difference_update(fresh)
        self._reads += read
        self._writes += written

    def dispatch(self, *dispatches: ReadyDispatch) -> Self:
        for ready in dispatches:
            self._touch(ready.reads, ready.writes)
            self._dispatch(ready, ready.grid)
            self._script.append(ready)
            self._grids.append(ready.grid)
        return self

    def _dispatch(self, ready: ReadyDispatch, grid: Grid) -> None:
        handle, pipeline = self.handle, ready.pipeline
        vk.vkCmdBindPipeline(handle, _BIND_POINT, pipeline.handle)
        vk.vkCmdBindDescriptorSets(
            handle, _BIND_POINT, pipeline.layout, 0, 1, ready.descriptor_set, 0, NULL
        )
        vk.vkCmdDispatch(handle, grid[0], grid[1], ready.depth)

    def with_grids(self, grids: list[Grid]) -> "Commands":
        """A new recording of the same dispatches and barriers, with other workgroup counts."""
        other, each = Commands(self._queue), iter(grids)
        other._script, other._grids = self._script, grids
        for x in self._script:
            if isinstance(x, ReadyDispatch):
                other._dispatch(x, next(each))
            else:
                other._barrier(x)
        return other

    @cached_property
    def log(self) -> list[Command | None]:
        """The dispatches of a finished recording, with None for each barrier."""
        grids = iter(self._grids)
        return [
            Command(x.shader, _regions(x.reads), _regions(x.writes), next(grids)[0])
            if isinstance(x, ReadyDispatch)
            else None
            for x in self._script
        ]

    def copy(self, source: Resource, target: Resource) -> None:
        """Transfer raw memory, as much as the smaller holds. At most one of the two is an image."""
        self._touch([source], [target])
        if isinstance(source, Buffer) and isinstance(target, Buffer):
            extent = (source.offset, target.offset, min(source.nbytes, target.nbytes))
            vk.vkCmdCopyBuffer(
                self.handle, source.handle, target.handle, 1, ffi.new("VkBufferCopy*", extent)
            )
        elif isinstance(source, Buffer) and isinstance(target, Image):
            region = _whole(source, target)
            vk.vkCmdCopyBufferToImage(
                self.handle, source.handle, target.handle, _GENERAL, 1, region
            )
        else:
            assert isinstance(source, Image)
            assert isinstance(target, Buffer)
            region = _whole(target, source)
            vk.vkCmdCopyImageToBuffer(
                self.handle, source.handle, _GENERAL, target.handle, 1, region
            )

    def run(self) -> None:
        device = self._queue.device
        if self._submission is None:
            # This also orders the next submission after this one, so none needs a barrier first.
            stages = _ALL_STAGES | vk.VK_PIPELINE_STAGE_HOST_BIT
            vk.vkCmdPipelineBarrier(
                self.handle, _ALL_STAGES, stages, 0, 1, _AT_END, 0, NULL, 0, NULL
            )
            check(vk.vkEndCommandBuffer(self.handle), "vkEndCommandBuffer")
            self._submission = new("SubmitInfo", pCommandBuffers=[self.handle])
        device.submit(self._submission, self._queue.fence)

    def close(self) -> None:
        vk.vkFreeCommandBuffers(self._queue.device.handle, self._queue.pool, 1, self._handles)


def _whole(buffer: Buffer, image: Image) -> Any:
    return ffi.new(
        "VkBufferImageCopy*", (buffer.offset, 0, 0, _ONE_LAYER, (0, 0, 0), image.extents)
    )

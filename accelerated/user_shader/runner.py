"""Compiles and dispatches a shader that is not ours, over tensors surrounded by poison."""

import itertools
import math
import operator
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from texeltwin.accelerated.kernels.glslang import compile_glsl
from texeltwin.accelerated.kernels.source import expand
from texeltwin.accelerated.user_shader.reflection import MAGIC, Slot
from texeltwin.accelerated.vulkan.api import NULL, address_of, create, ffi, vk
from texeltwin.accelerated.vulkan.commands import POISON, Commands, Queue, ReadyDispatch
from texeltwin.accelerated.vulkan.descriptors import DescriptorSets
from texeltwin.accelerated.vulkan.device import Device
from texeltwin.accelerated.vulkan.memory import ITEM_SIZES, Buffer, Heap, Image, Resource, Use
from texeltwin.accelerated.vulkan.pipeline import Pipeline
from texeltwin.accelerated.vulkan.readback import read_back
from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.errors import Error, require
from texeltwin.reference.layout import Layout

# A buffer's spare elements, for each spare texel that an image has: a whole workgroup's worth.
_SPARE_ELEMENTS = 64


def load_spirv(path: Path, include: Sequence[Path], defines: Mapping[str, object]) -> bytes:
    """From a SPIR-V file, or from GLSL whose includes are beside it or in those folders."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read the shader: {error}") from None
    if data.startswith(MAGIC):
        return data

    def read(name: str) -> str | None:
        places = [path] if name == str(path) else [x / name for x in (path.parent, *include)]
        return next((x.read_text("utf-8-sig", "replace") for x in places if x.is_file()), None)

    # The version must come first. Blanking it where it was keeps the lines' numbers.
    text, version = expand(read, str(path)), re.compile(r"(?m)^[ \t]*#version.*")
    lines = [
        (version.findall(text) or ["#version 450"])[0],
        "#extension GL_GOOGLE_cpp_style_line_directive : require",
        *(f"#define {name} {value}" for name, value in defines.items()),
        version.sub("", text),
    ]
    return compile_glsl("\n".join(lines))


class Operand(NamedTuple):
    slot: Slot
    dtype: str
    layout: Layout
    # As `layout.pack` gives them. The output has none.
    texels: Array | None = None


class Launch(NamedTuple):
    """One dispatch, as plain data. The first operand is the output."""

    shader: str
    spirv: bytes
    operands: Sequence[Operand]
    # By binding, with None for the push constants.
    blocks: Mapping[int | None, bytes]
    # The id and bytes of each specialization constant.
    constants: tuple[tuple[int, bytes], ...]
    workgroups: Shape
    # How many texels longer than the tensor each image is, as it would be after a shrink.
    spare: int
    # Threads along each axis of a workgroup.
    local_size: Shape = (1, 1, 1)


def input_poison(dtype: np.dtype[Any]) -> Array:
    """NaN, but not the output's: a stray write of what was read as poison would not show."""
    return np.array([-2], f"i{dtype.itemsize}").view(dtype)


def _resource(x: Operand, spare: int) -> Resource:
    if not x.layout.is_texture:
        return Buffer((x.layout.numel + spare * _SPARE_ELEMENTS) * ITEM_SIZES[x.dtype])
    width, height, depth = (extent + spare for extent in x.layout.extents)
    flat = x.layout.storage == "texture_2d"
    return Image(x.layout.storage, x.dtype, (width, height, 1 if flat else depth))


def _stage(x: Operand, resource: Resource, staging: Buffer) -> None:
    staging.mapped[:] = POISON
    if x.texels is not None:
        whole = staging.mapped[: resource.nbytes].view(x.texels.dtype)
        whole[:] = input_poison(whole.dtype)
        if isinstance(resource, Image):
            whole = whole.reshape(*resource.extents[::-1], 4)
        whole[tuple(map(slice, x.texels.shape))] = x.texels


def _descriptor_types(launch: Launch) -> list[tuple[int, int]]:
    """Each binding and its type: the operands', and then the uniform buffers'."""
    kinds = [(x.slot.binding, x.slot.kind) for x in launch.operands]
    kinds += [(x, "UNIFORM_BUFFER") for x in launch.blocks if x is not None]
    return [(binding, getattr(vk, f"VK_DESCRIPTOR_TYPE_{kind}")) for binding, kind in kinds]


class Launcher:
    def __init__(self, device: Device) -> None:
        self._device, self._queue = device, Queue(device)
        # The defaults are those of ExecuTorch's sampler: nearest, and repeating.
        self._sampler = address_of(create("Sampler", device.handle))
        self._pipelines: dict[object, Pipeline] = {}

    def _require_room(self, launch: Launch) -> None:
        """A driver need not object to a pipeline that is past its limits, and may do anything."""
        limits, size = self._device.properties, launch.local_size
        pushed, most = len(launch.blocks.get(None, b"")), limits.maxPushConstantsSize
        require(pushed <= most, f"the device has {most} bytes of push constants, not {pushed}")
        sides, most = tuple(limits.maxComputeWorkGroupSize), limits.maxComputeWorkGroupInvocations
        require(
            math.prod(size) <= most and all(map(operator.le, size, sides)),
            f"the device's workgroups have at most {most} threads within {sides}, not {size}",
        )
        buffers = sum(not x.layout.is_texture for x in launch.operands)
        most = self._device.limits.storage_buffers
        require(buffers <= most, f"the device binds {most} storage buffers, not {buffers}")

    def _pipeline(self, launch: Launch) -> Pipeline:
        if (launch.spirv, launch.constants) not in self._pipelines:
            self._require_room(launch)
            data = ffi.from_buffer(b"".join(x for _, x in launch.constants))
            starts = itertools.accumulate((len(x) for _, x in launch.constants), initial=0)
            places = [(key, at, len(x)) for (key, x), at in zip(launch.constants, starts)]
            entries = ffi.new("VkSpecializationMapEntry[]", places)
            info = ffi.new("VkSpecializationInfo*", (len(places), entries, len(data), data))
            self._pipelines[launch.spirv, launch.constants] = Pipeline(
                self._device.handle,
                launch.shader,
                _descriptor_types(launch),
                launch.spirv,
                push_bytes=len(launch.blocks.get(None, b"")),
                pSpecializationInfo=info if places else NULL,
            )
        return self._pipelines[launch.spirv, launch.constants]

    def _descriptors(self, resources: Sequence[Resource]) -> bytes:
        return b"".join(
            x.descriptors(x.nbytes) if isinstance(x, Buffer) else x.descriptor(False, self._sampler)
            for x in resources
        )

    def run(self, launch: Launch) -> tuple[Array, Shape | None]:
        """The output's memory, and the first place outside it that was written."""
        pipeline = self._pipeline(launch)
        resources = [_resource(x, launch.spare) for x in launch.operands]
        staging = [Buffer(x.nbytes) for x in resources]
        uniforms = {Buffer(len(x)): x for key, x in launch.blocks.items() if key is not None}
        with ExitStack() as stack:
            stack.enter_context(closing(Heap(self._device, Use.DEVICE, resources)))
            stack.enter_context(closing(Heap(self._device, Use.HOST, [*staging, *uniforms])))
            sets = stack.enter_context(closing(DescriptorSets(self._device)))
            descriptors = self._descriptors([*resources, *uniforms])
            (handle,) = sets.get([(pipeline, None, None)], lambda _: descriptors)
            commands = Commands(self._queue, resources, transfers=True)
            stack.callback(commands.close)
            for buffer, data in uniforms.items():
                buffer.mapped[: len(data)] = np.frombuffer(data, np.uint8)
            for operand, resource, buffer in zip(launch.operands, resources, staging):
                _stage(operand, resource, buffer)
                commands.copy(buffer, resource)
            if None in launch.blocks:
                pushed, stage = ffi.from_buffer(launch.blocks[None]), vk.VK_SHADER_STAGE_COMPUTE_BIT
                vk.vkCmdPushConstants(
                    commands.handle, pipeline.layout, stage, 0, len(pushed), pushed
                )
            x, y, z = launch.workgroups
            commands.dispatch(
                ReadyDispatch(
                    launch.shader, pipeline, handle, (x, y), resources[1:], resources[:1], z
                )
            )
            commands.copy(resources[0], staging[0])
            commands.run()
            output = launch.operands[0]
            return read_back(resources[0], output.dtype, output.layout, staging[0].mapped, True)

    def close(self) -> None:
        for pipeline in self._pipelines.values():
            pipeline.close()
        vk.vkDestroySampler(self._device.handle, ffi.cast("VkSampler", self._sampler), NULL)
        self._queue.close()

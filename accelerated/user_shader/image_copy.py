"""A copy from one image to another, in a shader too short to be wrong.

Whatever it changes is the device's fault, and not that of a kernel.
"""

from contextlib import closing

import numpy as np

from texeltwin.accelerated.kernels import cache
from texeltwin.accelerated.kernels.pipelines import cached_spirv
from texeltwin.accelerated.user_shader.reflection import Slot
from texeltwin.accelerated.user_shader.runner import Launch, Launcher, Operand
from texeltwin.accelerated.vulkan.device import Device
from texeltwin.reference.dtypes import Array, dtype_of
from texeltwin.reference.layout import Layout

_SHADER = """#version 450
#extension GL_EXT_samplerless_texture_functions : require
layout(binding = 0, rgba{bits}{suffix}) uniform writeonly {prefix}image{rank}D target;
layout(binding = 1) uniform {prefix}texture{rank}D source;
void main() {{
  ivec{rank} position = ivec{rank}(gl_WorkGroupID);
  imageStore(target, position, texelFetch(source, position, 0));
}}
"""
# By NumPy's kind: how GLSL spells the format and the types.
_SPELLINGS = {"f": ("f", ""), "i": ("i", "i"), "u": ("ui", "u")}


def image_copy(layout: Layout, texels: Array) -> Launch:
    """`texels` are as `layout.pack` gives them, with bools as bytes."""
    suffix, prefix = _SPELLINGS[texels.dtype.kind]
    rank = 2 if layout.storage == "texture_2d" else 3
    text = _SHADER.format(bits=8 * texels.itemsize, suffix=suffix, prefix=prefix, rank=rank)
    operands = [
        Operand(Slot(0, "STORAGE_IMAGE", layout.storage), dtype_of(texels), layout),
        Operand(Slot(1, "SAMPLED_IMAGE", layout.storage), dtype_of(texels), layout, texels),
    ]
    return Launch("a plain copy", cached_spirv(text), operands, {}, (), layout.extents, 0)


def copied(device: Device, layout: Layout, texels: Array) -> Array:
    with closing(Launcher(device)) as launcher:
        return launcher.run(image_copy(layout, texels))[0]


def has_half_stores(device: Device) -> bool:
    """Whether fp16 image stores work. SwiftShader's turn infinity into NaN and spoil a lane."""
    properties = device.adapter.properties
    key = f"half stores {bytes(properties.pipelineCacheUUID).hex()} {properties.driverVersion}"
    if (answer := cache.load(key)) is None:
        values = np.array([np.inf, 1, np.nan, -2, 3, -np.inf, 65504, np.nan], np.float16)
        layout = Layout(values.shape, 0, "texture_3d")
        got = layout.unpack(copied(device, layout, layout.pack(values)))
        cache.save(key, answer := bytes([np.array_equal(got, values, equal_nan=True)]))
    return bool(answer[0])

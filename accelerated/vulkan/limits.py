"""What a device can do. A test lowers these, so that small tensors reach the fallback paths."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from texeltwin.reference.errors import Error


@dataclass(frozen=True)
class Limits:
    """A feature is 1 where the device has it, and 0 where not."""

    image_2d: int
    image_3d: int
    # The range of one storage buffer descriptor, and how many of those a kernel may have.
    buffer_bytes: int
    storage_buffers: int
    allocation_bytes: int
    # Workgroups along one axis of a dispatch.
    workgroups: int
    # Threads in one workgroup.
    invocations: int
    shared_bytes: int
    # Iterations of all loops together, in one thread. Past this, older lavapipes silently
    # leave each loop, and other drivers may lose the device.
    loop_iterations: int
    # Workgroups that run at once. Vulkan has no portable query for this, so it only guides tuning.
    cores: int
    storage_8bit: int
    storage_16bit: int
    # Without it, 64-bit integers are emulated.
    int64: int
    # Whether shaders can preserve NaN, infinity and -0: in fp32, and in conversions to fp16.
    float_controls: int
    float16: int
    # Whether stores to fp16 images work. If not, those images are written as integers.
    half_stores: int
    # The side of the square fp16 cooperative matrices with fp32 sums, or 0.
    cooperative: int

    def stores_as_bits(self, dtype: str) -> bool:
        return dtype == "float16" and not self.half_stores

    def lowered(self, limits: Mapping[str, int]) -> "Limits":
        if unknown := limits.keys() - vars(self).keys():
            raise Error(f"unknown device limits: {', '.join(sorted(unknown))}")
        return replace(self, **{name: min(x, getattr(self, name)) for name, x in limits.items()})

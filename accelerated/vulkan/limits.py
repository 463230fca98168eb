"""What a device can do. Lowering these lets small tensors reach the fallbacks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from texeltwin.reference.errors import Error


@dataclass(frozen=True)
class Limits:
    """A feature is 1 where the device has it, and 0 where not."""

    image_2d: int
    image_3d: int
    # What one descriptor reaches, how many of those a kernel may have, and the largest allocation.
    buffer_bytes: int
    storage_buffers: int
    allocation_bytes: int
    # Workgroups along one axis of a dispatch.
    workgroups: int
    invocations: int
    shared_bytes: int
    # Of all loops together, in one invocation. Past it, older lavapipes silently leave each loop,
    # and other drivers may lose the device.
    loop_iterations: int
    # Workgroups that run at once. Vulkan has no portable query for this, so it only guides tuning.
    cores: int
    storage_8bit: int
    storage_16bit: int
    # Without it, 64-bit integers are emulated.
    int64: int
    # It can be told to keep NaN, infinity and -0: in fp32, and also in conversions to fp16.
    float_controls: int
    float16: int
    # Its stores to fp16 images passed `image_copy.py`. If not, they are written as integers.
    half_stores: int
    # The side of the square fp16 cooperative matrices with fp32 sums, or 0.
    cooperative: int

    def stores_as_bits(self, dtype: str) -> bool:
        return dtype == "float16" and not self.half_stores

    def lowered(self, limits: Mapping[str, int]) -> "Limits":
        if unknown := limits.keys() - vars(self).keys():
            raise Error(f"unknown device limits: {', '.join(sorted(unknown))}")
        return replace(self, **{name: min(x, getattr(self, name)) for name, x in limits.items()})

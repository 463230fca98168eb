"""Backends by name."""

import functools
from dataclasses import dataclass
from pathlib import Path

from texeltwin.backends.reference import ReferenceBackend
from texeltwin.reference.errors import Error
from texeltwin.reference.protocol import Backend


@dataclass(frozen=True)
class Target:
    """Which backend to open. It is plain data, so that another process can open the same one."""

    backend: str = "vulkan"
    # An index from `texeltwin devices`, or part of a name.
    device: int | str | None = None
    # A folder whose files replace the built-in shaders of the same name.
    shaders: Path | None = None
    validate: bool = False


@functools.cache
def open_backend(target: Target) -> Backend:
    """The process's one backend for this target, so that models share a device and pipelines."""
    if target.backend == "reference":
        return ReferenceBackend()
    if target.backend == "vulkan":
        from texeltwin.accelerated.backend import VulkanBackend

        return VulkanBackend(target.device, target.shaders, target.validate)
    if target.backend == "torch":
        from texeltwin.backends.torch import TorchBackend

        return TorchBackend()
    raise Error(f"unknown backend {target.backend!r}: choose vulkan, reference or torch")

"""Backends by name."""

import functools
import os
import pkgutil
import sys
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

from texeltwin.backends.reference import ReferenceBackend
from texeltwin.backends.support import Guarded
from texeltwin.reference.errors import Error
from texeltwin.reference.protocol import Backend
from texeltwin.shaders import shader_files

ENTRY_POINTS = "texeltwin.backends"
# After an ExecuTorch backend's name. Being part of the name, it works wherever a name does.
EXPORT = "+export"
_EXECUTORCH = {f"executorch-{x}": x for x in ("portable", "vulkan", "xnnpack")}


@dataclass(frozen=True)
class Target:
    """Which backend to open. It is plain data, so that another process can open the same one."""

    backend: str = "vulkan"
    # An index from `texeltwin devices`, or part of a name.
    device: int | str | None = None
    # A folder whose files replace the built-in shaders of the same name.
    shaders: Path | None = None
    validate: bool = False


def executorch_runtime(name: str) -> tuple[str, bool] | None:
    """For an ExecuTorch backend, which runtime it is and whether to go through the exporter."""
    runtime = _EXECUTORCH.get(name.removesuffix(EXPORT))
    return (runtime, name.endswith(EXPORT)) if runtime else None


def _foreign(name: str) -> Backend:
    """From `module:object` or an entry point. The object is a backend, or makes one if called."""
    installed = entry_points(group=ENTRY_POINTS)
    if ":" not in name and name not in installed.names:
        known = ", ".join(["vulkan", "reference", "torch", *_EXECUTORCH, *sorted(installed.names)])
        raise Error(f"unknown backend {name!r}: choose {known}, or module:object")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # A console script does not look there.
    try:
        found = pkgutil.resolve_name(name) if ":" in name else installed[name].load()
        is_maker = isinstance(found, type) or (callable(found) and not hasattr(found, "compile"))
        backend: Backend = found() if is_maker else found
    except Error:
        raise
    except Exception as error:
        raise Error(f"cannot open the backend {name!r}: {error!r}") from error
    return backend


def open_backend(target: Target) -> Backend:
    """The process's one backend for this target, so that models share a device and pipelines.

    An edited shader gets a new one, and so does a forked child, where an inherited device hangs.
    """
    overlay = (
        tuple(path.read_bytes() for path in shader_files(target.shaders)) if target.shaders else ()
    )
    return _open(target, overlay, os.getpid())


@functools.cache
def _open(target: Target, _overlay: object, _process: int) -> Backend:
    if target.backend == "reference":
        return ReferenceBackend()
    if target.backend == "vulkan":
        from texeltwin.accelerated.backend import VulkanBackend

        return VulkanBackend(target.device, target.shaders, target.validate)
    if target.backend == "torch":
        from texeltwin.backends.torch import TorchBackend

        return TorchBackend()
    if which := executorch_runtime(target.backend):
        from texeltwin.backends.executorch import ExecuTorchBackend

        return Guarded(ExecuTorchBackend(*which))
    return Guarded(_foreign(target.backend))


def resolve(
    backend: str | Backend, device: int | str | None = None, shaders: Path | None = None
) -> Backend:
    """A backend as users give it: by its name, or as their own object."""
    if isinstance(backend, str):
        return open_backend(Target(backend, device, shaders))
    return Guarded(backend)

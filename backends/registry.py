"""Backends by name."""

import contextlib
import functools
import inspect
import os
import pkgutil
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from texeltwin.accelerated.kernels.overlay import shader_texts
from texeltwin.backends.reference import ReferenceBackend
from texeltwin.backends.support import Guarded
from texeltwin.reference.arithmetic import Arithmetic
from texeltwin.reference.errors import Error
from texeltwin.reference.protocol import Backend

ENTRY_POINTS = "texeltwin.backends"
# This suffix to an ExecuTorch backend's name selects its exporter, wherever a name is taken.
EXPORT = "+export"
# A user's class or function gets each of these that it has a parameter for.
_MAKER_OPTIONS = ("device", "validate", "runner", "library")
_OWN = ("vulkan", "reference", "torch")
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
    # A command that runs a program file, here or elsewhere (docs/runners.md).
    runner: str | None = None
    # Separately built parts of the runtime, to load into it.
    library: tuple[Path, ...] = ()
    # Replaces the arithmetic that the backend declares. It is text for `Arithmetic.parse`.
    arithmetic: str | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The fields that are set, other than the backend's name."""
        unset = vars(Target(self.backend))
        return {name: x for name, x in vars(self).items() if x != unset[name]}

    @property
    def is_built_in(self) -> bool:
        return self.backend in _OWN or bool(executorch_runtime(self.backend))

    @contextlib.contextmanager
    def importable(self) -> Iterator[None]:
        """While this lasts, a user's backend is also looked for in the current folder."""
        folder = os.getcwd()
        with contextlib.ExitStack() as stack:
            if not self.is_built_in and folder not in sys.path:
                sys.path.append(folder)
                stack.callback(sys.path.remove, folder)
            yield

    def require_honoured(self, honoured: Collection[str] = ()) -> None:
        """Refuse any other option. Ignoring one would pass a test of something that never ran."""
        if ignored := [name for name in self.options if name not in honoured]:
            names = " or ".join(f"`{name}`" for name in ignored)
            is_foreign = self.backend == Target.backend and {"runner", "library"} & {*ignored}
            advice = "name another, such as executorch-vulkan" if is_foreign else "leave that out"
            raise Error(f"the backend {self.backend} cannot honour {names}: {advice}")

    def shader_texts(self) -> dict[str, str]:
        """The shaders that it runs, by name. Only our Vulkan twin has any."""
        if self.backend == "vulkan":
            return shader_texts(self.shaders)
        self.require_honoured((*_MAKER_OPTIONS, "arithmetic"))
        return {}


def executorch_runtime(name: str) -> tuple[str, bool] | None:
    """For an ExecuTorch backend, which runtime it is and whether to go through the exporter."""
    runtime = _EXECUTORCH.get(name.removesuffix(EXPORT))
    return (runtime, name.endswith(EXPORT)) if runtime else None


def _foreign(target: Target) -> Backend:
    """From `module:object` or an entry point. The object is a backend, or makes one if called."""
    name, installed = target.backend, entry_points(group=ENTRY_POINTS)
    if ":" not in name and name not in installed.names:
        known = ", ".join([*_OWN, *_EXECUTORCH, *sorted(installed.names)])
        raise Error(f"unknown backend {name!r}: choose {known}, or module:object")
    try:
        found = pkgutil.resolve_name(name) if ":" in name else installed[name].load()
        is_maker = isinstance(found, type) or (callable(found) and not hasattr(found, "compile"))
        target.require_honoured(
            inspect.signature(found).parameters if is_maker and target.options else ()
        )
        backend: Backend = found(**target.options) if is_maker else found
    except Error:
        raise
    except Exception as error:
        raise Error(f"cannot open the backend {name!r}: {error!r}") from error
    return backend


def open_backend(target: Target) -> Backend:
    """The process's one backend for this target, so that models share a device and pipelines.

    An edited shader gets a new one, and so does a forked child, where an inherited device hangs.
    """
    overlay = tuple(target.shader_texts().items()) if target.shaders else ()
    return _open(target, overlay, os.getpid())


@functools.cache
def _open(target: Target, _overlay: object, _process: int) -> Backend:
    if target.backend == "vulkan":
        from texeltwin.accelerated.runtime.backend import VulkanBackend

        target.require_honoured(("device", "shaders", "validate"))
        return VulkanBackend(target.device, target.shaders, target.validate)
    arithmetic = None if target.arithmetic is None else Arithmetic.parse(target.arithmetic)
    if not target.is_built_in:
        with target.importable():
            return Guarded(_foreign(replace(target, arithmetic=None)), arithmetic)
    if which := executorch_runtime(target.backend):
        from texeltwin.backends.executorch import open_executorch

        target.require_honoured(("runner", "library", "arithmetic"))
        backend = open_executorch(*which, target.runner, target.library)
        backend.arithmetic = arithmetic or backend.arithmetic
        return Guarded(backend)
    target.require_honoured()
    if target.backend == "torch":
        from texeltwin.backends.torch import TorchBackend

        return TorchBackend()
    return ReferenceBackend()


def resolve(
    backend: str | Backend, device: int | str | None = None, shaders: Path | None = None
) -> Backend:
    """A backend as users give it: by its name, or as their own object."""
    if isinstance(backend, str):
        return open_backend(Target(backend, device, shaders))
    guarded = Guarded(backend)
    Target(guarded.description, device, shaders).require_honoured()  # It is open already.
    return guarded

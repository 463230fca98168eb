"""Finds and opens the Vulkan loader."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

from texeltwin.reference.errors import DeviceError


def install_advice(platform: str = sys.platform) -> str:
    if platform == "darwin":
        return (
            "`brew install vulkan-loader molten-vk` gives the loader and a driver. So does the "
            "Vulkan SDK, once its setup-env.sh has set VULKAN_SDK."
        )
    return (
        "On Debian or Ubuntu, `apt-get install libvulkan1 mesa-vulkan-drivers` gives the loader "
        "and drivers, with one that needs no GPU. Elsewhere, install the loader and a driver."
    )


def declarations() -> Any:
    """The `vulkan` package's FFI. Importing the package would open the loader by its bare name."""
    package = importlib.util.find_spec("vulkan")
    folders = package.submodule_search_locations if package else []
    spec = importlib.machinery.PathFinder.find_spec("vulkan._vulkancache", folders)
    if not (spec and spec.loader):
        raise DeviceError("the `vulkan` package is missing: pip install vulkan")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.ffi


def open_loader(ffi: Any, platform: str) -> Any:
    # macOS looks for a bare name in neither the SDK's folder nor Homebrew's.
    name = "libvulkan.1.dylib" if platform == "darwin" else "libvulkan.so.1"
    prefixes = filter(None, (os.environ.get("VULKAN_SDK"), "/opt/homebrew", "/usr/local"))
    for path in (name, *(f"{prefix}/lib/{name}" for prefix in prefixes)):
        with contextlib.suppress(OSError):
            return ffi.dlopen(path)
    raise DeviceError(f"the Vulkan loader is not installed. {install_advice(platform)}")

"""The boundary to the `vulkan` package.

We call its raw library: the wrappers cost four times as much, and free nested structs too early.
A pointer stored in a struct does not keep its target alive, so hold each target in a variable.
"""

import functools
import re
from typing import Any

from texeltwin.reference.errors import DeviceError, DeviceLostError

INSTALL_ADVICE = (
    "On Debian or Ubuntu, `apt-get install libvulkan1 mesa-vulkan-drivers` gives the loader and "
    "drivers, with one that needs no GPU. Elsewhere, install the Vulkan loader and a driver."
)

try:
    import vulkan as vk
except OSError:
    raise DeviceError(f"the Vulkan loader is not installed. {INSTALL_ADVICE}") from None

ffi, lib = vk.ffi, vk.lib
NULL = ffi.NULL
__all__ = ["NULL", "ffi", "lib", "vk"]


def check(result: int, call: str) -> None:
    if result == vk.VK_ERROR_DEVICE_LOST:
        raise DeviceLostError(f"{call}: the device was lost")
    if result < 0:
        raise DeviceError(f"{call} failed with {ffi.string(ffi.cast('VkResult', result))}")


@functools.cache
def _struct_type(name: str) -> tuple[Any, int]:
    words = re.findall(
        r"\d+Bit|[A-Z]{2,}(?![a-z])|[A-Z][a-z]+(?:(?<=Float)16|(?<=Int)8)?|\d+", name
    )
    return ffi.typeof(f"Vk{name}*"), getattr(vk, f"VK_STRUCTURE_TYPE_{'_'.join(words).upper()}")


def new(name: str, **fields: Any) -> Any:
    """A pointer to the struct `Vk<name>`, with its sType set."""
    pointer, fields["sType"] = _struct_type(name)
    return ffi.new(pointer, fields)


def create(kind: str, device: Any, **fields: Any) -> Any:
    """Call `vkCreate<kind>` with these fields in its create info."""
    handle = ffi.new(f"Vk{kind}*")
    info = new(f"{kind}CreateInfo", **fields)
    check(getattr(lib, f"vkCreate{kind}")(device, info, NULL, handle), f"vkCreate{kind}")
    return handle[0]


def listed(function: Any, item: str, *arguments: Any) -> Any:
    """The array that an enumerating call fills."""
    count = ffi.new("uint32_t*")
    function(*arguments, count, NULL)
    items = ffi.new(f"{item}[]", count[0])
    if hasattr(ffi.new(f"{item}*")[0], "sType"):
        for entry in items:
            entry.sType = _struct_type(item.removeprefix("Vk"))[1]
    function(*arguments, count, items)
    return items


def text(chars: Any) -> str:
    return str(ffi.string(chars).decode(errors="replace"))


def number(handle: Any) -> int:
    return int(ffi.cast("uintptr_t", handle))

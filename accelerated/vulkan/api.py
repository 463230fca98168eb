"""The boundary to the Vulkan loader, by way of the `vulkan` package's declarations.

We call the raw library: the package's wrappers cost four times as much, and free nested structs too
early. A pointer stored in a struct does not keep its target alive, so hold each one in a variable.
"""

import functools
import os
import re
import sys
import weakref
from collections.abc import Callable
from typing import Any

from texeltwin.accelerated.vulkan.loader import declarations, open_loader
from texeltwin.reference.errors import DeviceError, DeviceLostError

ffi = declarations()
# Both the functions and the constants.
vk = open_loader(ffi, sys.platform)
NULL = ffi.NULL


def api_version(major: int, minor: int) -> int:
    return major << 22 | minor << 12


def closer(
    owner: object, close: Callable[..., object], *arguments: Any
) -> "weakref.finalize[..., Any]":
    """Calls `close` once: when called, when `owner` is collected, or when the process exits.

    Not in a forked child, which has none of the driver's threads and would wait for them for ever.
    """
    process = os.getpid()
    return weakref.finalize(owner, lambda: os.getpid() == process and close(*arguments))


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
    check(getattr(vk, f"vkCreate{kind}")(device, info, NULL, handle), f"vkCreate{kind}")
    return handle[0]


def listed(function: Any, item: str, *arguments: Any) -> Any:
    """Call an enumerating function twice: for the count, and then for the array of `item`."""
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


def address_of(handle: Any) -> int:
    return int(ffi.cast("uintptr_t", handle))

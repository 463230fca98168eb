"""The boundary to the Vulkan loader, by way of the `vulkan` package's declarations.

We call the raw library: the package's wrappers cost four times as much, and free nested structs too
early. A pointer stored in a struct does not keep its target alive, unless `new` made the struct.
"""

import functools
import itertools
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
# For each struct from `new`, all that it points to.
_targets: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


def closer(owner: object, close: Callable[[], object]) -> "weakref.finalize[..., Any]":
    """Calls `close` once: when called, when `owner` is collected, or when the process exits.

    Not in a forked child, which has none of the driver's threads and would wait for them for ever.
    """
    process = os.getpid()
    return weakref.finalize(owner, lambda: os.getpid() == process and close())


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


@functools.cache
def _array_field(struct: Any, field: str) -> tuple[str, str]:
    """The name of the count that Vulkan puts before an array field, and the array's C type."""
    pairs = itertools.pairwise(struct.fields)
    count, member = next((before, x) for (before, _), (name, x) in pairs if name == field)
    return count, ffi.getctype(member.type.item, "[]")


def new(name: str, **fields: Any) -> Any:
    """A pointer to the struct `Vk<name>`, with its sType set. A list also sets its count."""
    pointer, fields["sType"] = _struct_type(name)
    contents = []
    for field in [field for field, value in fields.items() if isinstance(value, list)]:
        count, array = _array_field(pointer.item, field)
        contents.append(items := [c_string(x) if isinstance(x, str) else x for x in fields[field]])
        fields[count], fields[field] = len(items), ffi.new(array, items)
    struct = ffi.new(pointer, fields)
    _targets[struct] = fields, contents
    return struct


def fetch(function: str, *arguments: Any) -> Any:
    """Call a function whose last argument points to its result, and give that pointer."""
    result = ffi.new(ffi.typeof(f"PFN_{function}").args[-1])
    check(getattr(vk, function)(*arguments, result) or vk.VK_SUCCESS, function)
    return result


def create(kind: str, device: Any, **fields: Any) -> Any:
    """Call `vkCreate<kind>` with these fields in its create info."""
    return fetch(f"vkCreate{kind}", device, new(f"{kind}CreateInfo", **fields), NULL)[0]


def listed(function: Any, *arguments: Any) -> Any:
    """Call an enumerating function twice: for the count, and then for the array."""
    count, pointer = ffi.new("uint32_t*"), ffi.typeof(function).args[-1]
    function(*arguments, count, NULL)
    items = ffi.new(ffi.getctype(pointer.item, "[]"), count[0])
    if hasattr(ffi.new(pointer)[0], "sType"):
        for entry in items:
            entry.sType = _struct_type(pointer.item.cname.partition("Vk")[2])[1]
    function(*arguments, count, items)
    return items


def c_string(value: str) -> Any:
    return ffi.new("char[]", value.encode())


def text(chars: Any) -> str:
    return str(ffi.string(chars).decode(errors="replace"))


def address_of(handle: Any) -> int:
    return int(ffi.cast("uintptr_t", handle))

"""Finds out which GPU and driver a runtime used, from what it and its machine print."""

import re

from texeltwin.backends.executorch.program import Executable
from texeltwin.formats.executorch.write import to_pte
from texeltwin.reference.graph import Graph, Node
from texeltwin.reference.inputs import Input

# This makes the Khronos loader name the device and the driver of each VkDevice that is made.
LOADER_LOG = {"VK_LOADER_DEBUG": "layer,driver"}
# Android has another loader, and one GPU, which its own command describes.
DEVICE_LISTING = "vulkaninfo --summary || cmd gpu vkjson"
SMALLEST_GRAPH = Graph((Input("x", "float32", (4,)),), (Node("abs", ("x",), "y"),), ("y",))


def smallest_program(delegate: str) -> Executable:
    return Executable(to_pte(SMALLEST_GRAPH, delegate, as_exporter=True))


def _field(name: str, text: str) -> list[str]:
    """The values of a field, in the text of vulkaninfo or in Android's JSON."""
    return re.findall(rf'\b{name}"?\s*[=:]\s*"?(.*?)"?,?\s*$', text, re.MULTILINE)


def vulkan_device(log: str) -> str:
    """From the log of a run with LOADER_LOG, followed by a listing of the machine's devices."""
    names = _field("deviceName", log)
    drivers = _field("driverInfo", log) or _field("driverVersion", log)
    if used := re.search(r'Using "(.*)" with driver: "(.*)"', log):
        return f"{used[1]}, driver {dict(zip(names, drivers)).get(used[1], used[2])}"
    if len(set(names)) == 1:
        return f"{names[0]}, driver {drivers[0] if drivers else 'unknown'}"
    return f"one of {', '.join(names)}" if names else "a Vulkan device that could not be named"

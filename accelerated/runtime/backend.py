"""The Vulkan backend: one device, and the pipelines that its programs share."""

import weakref
from contextlib import ExitStack, closing
from pathlib import Path

from texeltwin.accelerated.kernels.pipelines import Pipelines
from texeltwin.accelerated.kernels.source import Sources
from texeltwin.accelerated.kernels.specialization import Specializer
from texeltwin.accelerated.runtime.bind import Binder
from texeltwin.accelerated.runtime.program import VulkanProgram
from texeltwin.accelerated.user_shader.image_copy import has_half_stores
from texeltwin.accelerated.vulkan.api import closer
from texeltwin.accelerated.vulkan.descriptors import DummyDescriptors
from texeltwin.accelerated.vulkan.device import Device
from texeltwin.reference.graph import Graph
from texeltwin.reference.protocol import Options


def _close_programs(programs: "weakref.WeakSet[VulkanProgram]") -> None:
    for program in list(programs):
        program.close()


class VulkanBackend:
    is_observable = True

    def __init__(
        self, device: int | str | None = None, shaders: Path | None = None, validate: bool = False
    ) -> None:
        sources = Sources(shaders)
        cleanup = ExitStack()
        self.close = closer(self, cleanup.close)
        self.device = cleanup.enter_context(closing(Device(device, validate)))
        self.device.limits = self.device.limits.lowered(
            {"half_stores": has_half_stores(self.device)}
        )
        self.pipelines = cleanup.enter_context(closing(Pipelines(self.device, sources)))
        self._dummies = cleanup.enter_context(closing(DummyDescriptors(self.device)))
        self._programs: weakref.WeakSet[VulkanProgram] = weakref.WeakSet()
        cleanup.callback(_close_programs, self._programs)
        self.description = self.device.adapter.description

    def binder(self, options: Options) -> Binder:
        return Binder(self.device, self.pipelines, self._dummies, Specializer(self.device, options))

    def compile(
        self, graph: Graph, options: Options, binder: Binder | None = None
    ) -> VulkanProgram:
        program = VulkanProgram(graph, options, binder or self.binder(options), self.compile)
        self._programs.add(program)
        return program

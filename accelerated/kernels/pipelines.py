"""Compute pipelines by kernel, with the SPIR-V and driver caches behind them."""

import functools
import inspect
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from texeltwin.accelerated.kernels import cache, glslang, instrument, int64
from texeltwin.accelerated.kernels import spirv as module
from texeltwin.accelerated.kernels.source import (
    PARAMS_BINDING,
    STATUS_BINDING,
    STRAY_BINDING,
    Kernel,
    Sources,
)
from texeltwin.accelerated.vulkan.api import NULL, check, closer, create, ffi, new, vk
from texeltwin.accelerated.vulkan.device import Device

_COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT
_DESCRIPTOR_BYTES = 24
# How many pipelines to keep after their last model closes, besides the common ones, which all stay.
_SPARE_PIPELINES = 64
_MAX_DRIVER_CACHE_BYTES = 64 << 20


@functools.cache
def _passes() -> str:
    """Rewritten SPIR-V depends on these sources, as well as on the shader's."""
    return "".join(map(inspect.getsource, (module, instrument, int64)))


def cached_spirv(text: str, *passes: Callable[[bytes], bytes]) -> bytes:
    names = [x.__name__ for x in passes]
    key = f"{glslang.fingerprint()}\n{names}\n{_passes() if passes else ''}\n{text}"
    spirv = cache.load(key)
    if spirv is None:
        spirv = glslang.compile_glsl(text)
        for rewritten in passes:
            spirv = rewritten(spirv)
        cache.save(key, spirv)
    return spirv


def _bindings(kernel: Kernel) -> list[tuple[int, int]]:
    """Each binding's number and descriptor type."""
    bindings = [(PARAMS_BINDING, vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER)]
    if kernel.can_fail:
        bindings.append((STATUS_BINDING, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER))
    if kernel.checked:
        bindings.append((STRAY_BINDING, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER))
    slots = [(port, storage) for port in kernel.ports for storage in port.bindings]
    for number, (port, storage) in enumerate(slots, STRAY_BINDING + 1):
        if storage == "buffer":
            bindings.append((number, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER))
        elif port.writable:
            bindings.append((number, vk.VK_DESCRIPTOR_TYPE_STORAGE_IMAGE))
        else:
            bindings.append((number, vk.VK_DESCRIPTOR_TYPE_SAMPLED_IMAGE))
    return bindings


class Pipeline:
    """It lasts while something refers to it. `template` fills a set from packed descriptors."""

    def __init__(
        self,
        device: Any,
        name: str,
        bindings: Sequence[tuple[int, int]],
        spirv: bytes,
        driver_cache: Any = NULL,
        push_bytes: int = 0,
        **stage_fields: Any,
    ) -> None:
        made: list[tuple[str, Any]] = []
        self.close = closer(self, _destroy, device, made)

        def make(kind: str, **fields: Any) -> Any:
            made.append((kind, create(kind, device, **fields)))
            return made[-1][1]

        self.descriptors = len(bindings)
        entries = [
            (number, 0, 1, kind, i * _DESCRIPTOR_BYTES, _DESCRIPTOR_BYTES)
            for i, (number, kind) in enumerate(bindings)
        ]
        self.set_layout = make(
            "DescriptorSetLayout",
            bindingCount=len(bindings),
            pBindings=ffi.new(
                "VkDescriptorSetLayoutBinding[]", [(*x, 1, _COMPUTE) for x in bindings]
            ),
        )
        self.template = make(
            "DescriptorUpdateTemplate",
            descriptorUpdateEntryCount=len(entries),
            pDescriptorUpdateEntries=ffi.new("VkDescriptorUpdateTemplateEntry[]", entries),
            descriptorSetLayout=self.set_layout,
        )
        set_layouts = ffi.new("VkDescriptorSetLayout*", self.set_layout)
        self.layout = make(
            "PipelineLayout",
            setLayoutCount=1,
            pSetLayouts=set_layouts,
            pushConstantRangeCount=int(push_bytes > 0),
            pPushConstantRanges=ffi.new("VkPushConstantRange*", (_COMPUTE, 0, push_bytes)),
        )
        shader = make(
            "ShaderModule", codeSize=len(spirv), pCode=ffi.from_buffer("uint32_t[]", spirv)
        )
        entry = ffi.new("char[]", b"main")
        stage_fields |= {"stage": _COMPUTE, "module": shader, "pName": entry}
        stage = new("PipelineShaderStageCreateInfo", **stage_fields)
        info = new("ComputePipelineCreateInfo", stage=stage[0], layout=self.layout)
        handle = ffi.new("VkPipeline*")
        result = vk.vkCreateComputePipelines(device, driver_cache, 1, info, NULL, handle)
        check(result, f"compiling {name}")
        self.handle = handle[0]
        made.append(("Pipeline", self.handle))


def _destroy(device: Any, made: list[tuple[str, Any]]) -> None:
    for kind, handle in reversed(made):
        getattr(vk, f"vkDestroy{kind}")(device, handle, NULL)


class Pipelines:
    def __init__(self, device: Device, sources: Sources) -> None:
        self._device, self._sources = device, sources
        self._lock = threading.Lock()
        self._alive: weakref.WeakValueDictionary[Kernel, Pipeline] = weakref.WeakValueDictionary()
        self._common: dict[Kernel, Pipeline] = {}
        self._recent: OrderedDict[Kernel, Pipeline] = OrderedDict()
        self.created = self._saved = 0
        self._cache_key = f"pipelines {bytes(device.adapter.properties.pipelineCacheUUID).hex()}"
        data = cache.load(self._cache_key) or b""
        self._driver_cache = create(
            "PipelineCache",
            device.handle,
            initialDataSize=len(data),
            pInitialData=ffi.from_buffer(data),
        )

    def get(self, kernels: Sequence[Kernel], params: Sequence[Mapping[str, Any]]) -> list[Pipeline]:
        """`params` only tell the names and types of each kernel's parameters."""
        with self._lock:
            found = [self._common.get(kernel) or self._alive.get(kernel) for kernel in kernels]
            missing = {k: p for k, p, pipeline in zip(kernels, params, found) if pipeline is None}
            made = {}
            if missing:
                with ThreadPoolExecutor(os.cpu_count()) as pool:
                    made = dict(zip(missing, pool.map(self._make, missing, missing.values())))
            for kernel, pipeline in made.items():
                self._alive[kernel] = pipeline
                (self._common if kernel.is_common else self._recent)[kernel] = pipeline
                if len(self._recent) > _SPARE_PIPELINES:
                    self._recent.popitem(last=False)
            self.created += len(made)
            return [pipeline or made[kernel] for kernel, pipeline in zip(kernels, found)]

    def _make(self, kernel: Kernel, params: Mapping[str, Any]) -> Pipeline:
        features, passes = dict(kernel.features), []
        if kernel.instrumented:
            passes.append(instrument.instrumented)
        if features["EMULATES_INT64"]:
            passes.append(int64.emulated)
        spirv = cached_spirv(self._sources.text(kernel, params), *passes)
        if features["HAS_FLOAT_CONTROLS"]:
            spirv = module.with_float_controls(
                spirv, (32, 16) if features["HAS_FLOAT16"] else (32,)
            )
        full = vk.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
        flags = full if "COOPERATIVE" in dict(kernel.defines) else 0
        device, bindings = self._device.handle, _bindings(kernel)
        return Pipeline(device, kernel.shader, bindings, spirv, self._driver_cache, flags=flags)

    def save(self) -> None:
        """Write the driver's cache, if it has grown. Of parallel workers, the last one wins."""
        with self._lock:
            if self._saved == self.created:
                return
            self._saved, size = self.created, ffi.new("size_t*")
            vk.vkGetPipelineCacheData(self._device.handle, self._driver_cache, size, NULL)
            # It cannot be trimmed, so an overgrown one starts again.
            data = ffi.new("char[]", size[0] if size[0] <= _MAX_DRIVER_CACHE_BYTES else 0)
            size[0] = len(data)
            vk.vkGetPipelineCacheData(self._device.handle, self._driver_cache, size, data)
            cache.save(self._cache_key, bytes(ffi.buffer(data, size[0])))

    def close(self) -> None:
        self.save()
        for pipeline in list(self._alive.values()):
            pipeline.close()
        vk.vkDestroyPipelineCache(self._device.handle, self._driver_cache, NULL)

"""Compute pipelines by kernel, with the SPIR-V and driver caches behind them."""

import functools
import inspect
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from texeltwin.accelerated.kernels import cache, glslang, instrument, int64, spirv
from texeltwin.accelerated.kernels.dispatch import Dispatch
from texeltwin.accelerated.kernels.source import (
    PARAMS_BINDING,
    STATUS_BINDING,
    STRAY_BINDING,
    Kernel,
    Sources,
)
from texeltwin.accelerated.vulkan.api import NULL, create, ffi, vk
from texeltwin.accelerated.vulkan.device import Device
from texeltwin.accelerated.vulkan.pipeline import Pipeline

# How many pipelines to keep after their last model closes, besides the common ones, which all stay.
_SPARE_PIPELINES = 64
_MAX_DRIVER_CACHE_BYTES = 64 << 20


@functools.cache
def _passes() -> str:
    """The source of the SPIR-V passes, which is part of the key of what they rewrite."""
    return "".join(map(inspect.getsource, (spirv, instrument, int64)))


def cached_spirv(text: str, *passes: Callable[[bytes], bytes]) -> bytes:
    names = [x.__name__ for x in passes]
    key = f"{glslang.fingerprint()}\n{names}\n{_passes() if passes else ''}\n{text}"
    if (code := cache.load(key)) is None:
        code = glslang.compile_glsl(text)
        for rewritten in passes:
            code = rewritten(code)
        cache.save(key, code)
    return code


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


class Pipelines:
    def __init__(self, device: Device, sources: Sources) -> None:
        self._device, self.sources = device, sources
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

    def get(self, kernels: Sequence[Kernel], dispatches: Sequence[Dispatch]) -> list[Pipeline]:
        """A pipeline for each kernel, given one of its dispatches. New ones compile in parallel."""
        with self._lock:
            found = [self._common.get(kernel) or self._alive.get(kernel) for kernel in kernels]
            missing = {k: x for k, x, known in zip(kernels, dispatches, found) if known is None}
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

    def _make(self, kernel: Kernel, dispatch: Dispatch) -> Pipeline:
        features, passes = dict(kernel.features), []
        if kernel.instrumented:
            passes.append(instrument.instrumented)
        if features["EMULATES_INT64"]:
            passes.append(int64.emulated)
        code = cached_spirv(self.sources.text(kernel, dispatch), *passes)
        if features["HAS_FLOAT_CONTROLS"]:
            code = spirv.with_float_controls(code, (32, 16) if features["HAS_FLOAT16"] else (32,))
        full = vk.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
        flags = full if "COOPERATIVE" in dict(kernel.defines) else 0
        device, bindings = self._device.handle, _bindings(kernel)
        return Pipeline(device, kernel.shader, bindings, code, self._driver_cache, flags=flags)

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

"""A compute pipeline and its layouts."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from texeltwin.accelerated.vulkan.api import NULL, c_string, check, closer, create, ffi, new, vk

_COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT
_DESCRIPTOR_BYTES = 24


class Pipeline:
    """A compute pipeline, which is destroyed once nothing refers to it.

    `bindings` are pairs of a binding's number and its descriptor type. `template` fills a
    descriptor set from their descriptors, packed end to end in the same order.
    """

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
        cleanup = ExitStack()
        self.close = closer(self, cleanup.close)

        def make(kind: str, **fields: Any) -> Any:
            handle = create(kind, device, **fields)
            cleanup.callback(getattr(vk, f"vkDestroy{kind}"), device, handle, NULL)
            return handle

        self.descriptors = len(bindings)
        entries = [
            (number, 0, 1, kind, i * _DESCRIPTOR_BYTES, _DESCRIPTOR_BYTES)
            for i, (number, kind) in enumerate(bindings)
        ]
        self.set_layout = make(
            "DescriptorSetLayout", pBindings=[(*x, 1, _COMPUTE) for x in bindings]
        )
        self.template = make(
            "DescriptorUpdateTemplate",
            pDescriptorUpdateEntries=entries,
            descriptorSetLayout=self.set_layout,
        )
        pushed = [(_COMPUTE, 0, push_bytes)] if push_bytes else []
        self.layout = make(
            "PipelineLayout", pSetLayouts=[self.set_layout], pPushConstantRanges=pushed
        )
        shader = make(
            "ShaderModule", codeSize=len(spirv), pCode=ffi.from_buffer("uint32_t[]", spirv)
        )
        stage_fields |= {"stage": _COMPUTE, "module": shader, "pName": c_string("main")}
        stage = new("PipelineShaderStageCreateInfo", **stage_fields)
        info = new("ComputePipelineCreateInfo", stage=stage[0], layout=self.layout)
        handle = ffi.new("VkPipeline*")
        result = vk.vkCreateComputePipelines(device, driver_cache, 1, info, NULL, handle)
        check(result, f"compiling {name}")
        self.handle = handle[0]
        cleanup.callback(vk.vkDestroyPipeline, device, self.handle, NULL)

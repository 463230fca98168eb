"""A compute pipeline and its layouts."""

from collections.abc import Sequence
from typing import Any

from texeltwin.accelerated.vulkan.api import NULL, check, closer, create, ffi, new, vk

_COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT
_DESCRIPTOR_BYTES = 24


class Pipeline:
    """It is destroyed once nothing refers to it.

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

"""A logical device with one compute queue, shared by every model on it."""

import threading
import time
from typing import Any

from texeltwin.accelerated.vulkan.api import NULL, check, create, fetch, ffi, listed, new, text, vk
from texeltwin.accelerated.vulkan.instance import Instance
from texeltwin.accelerated.vulkan.limits import Limits
from texeltwin.reference.errors import DeviceError, ValidationError

# The optional features that shaders use: by struct, its extension and the members to enable.
_FEATURES = {
    "16BitStorageFeatures": ("VK_KHR_16bit_storage", "storageBuffer16BitAccess"),
    "8BitStorageFeatures": ("VK_KHR_8bit_storage", "storageBuffer8BitAccess"),
    "ShaderFloat16Int8Features": ("VK_KHR_shader_float16_int8", "shaderFloat16"),
    "VulkanMemoryModelFeatures": (
        "VK_KHR_vulkan_memory_model",
        "vulkanMemoryModel",
        "vulkanMemoryModelDeviceScope",
    ),
    "SubgroupSizeControlFeatures": ("VK_EXT_subgroup_size_control", "computeFullSubgroups"),
    "CooperativeMatrixFeaturesKHR": ("VK_KHR_cooperative_matrix", "cooperativeMatrix"),
}
_CORE_FEATURES = ("shaderInt16", "shaderInt64")
_FLOAT_CONTROLS = "VK_KHR_shader_float_controls"
# Memory with any other property, such as AMD's device-coherent kind, needs a feature of its own.
_PLAIN_MEMORY = (
    vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
    | vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT
    | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
    | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
)
_TYPICAL_CORES = {"discrete GPU": 48, "CPU": 1}
# One shader thread that loops much longer than this runs for seconds, and its driver may give up.
_SAFE_ITERATIONS = 2**21
# A thread that sleeps on a fence can take 0.1 ms to wake, so it first polls for this long.
_POLL_SECONDS = 0.004


class Device:
    def __init__(self, wanted: int | str | None = None, validate: bool = False) -> None:
        self.instance = Instance(validate)
        try:
            self.adapter = self.instance.choose(wanted)
            self._open()
        except BaseException:
            self.instance.close()
            raise
        self.is_cpu = self.adapter.kind == "CPU"
        self.properties = self.adapter.properties.limits
        memory = fetch("vkGetPhysicalDeviceMemoryProperties", self.adapter.handle)
        self._memory_flags = [x.propertyFlags for x in memory.memoryTypes][: memory.memoryTypeCount]
        self.is_lavapipe = "llvmpipe" in self.adapter.name
        self.is_old_lavapipe = self.is_lavapipe and self.adapter.properties.driverVersion >> 22 < 26
        self._queue_lock = threading.Lock()
        self.limits = self._read_limits()

    def _open(self) -> None:
        physical = self.adapter.handle
        families = listed(vk.vkGetPhysicalDeviceQueueFamilyProperties, physical)
        self.family = next(
            i for i, x in enumerate(families) if x.queueFlags & vk.VK_QUEUE_COMPUTE_BIT
        )
        self.timestamp_bits = families[self.family].timestampValidBits
        offered = listed(vk.vkEnumerateDeviceExtensionProperties, physical, NULL)
        self._extensions = {text(x.extensionName) for x in offered}
        self.features: set[str] = set()
        # A driver that offers the portability subset requires it to be enabled.
        names = list(self._extensions & {"VK_KHR_portability_subset", _FLOAT_CONTROLS})
        chain = NULL
        for struct, (extension, *members) in _FEATURES.items():
            has = extension in self._extensions and self._query("Features", struct)
            if has and all(getattr(has, member) for member in members):
                chain = new(f"PhysicalDevice{struct}", pNext=chain, **dict.fromkeys(members, 1))
                names.append(extension)
                self.features.update(members)
        core = fetch("vkGetPhysicalDeviceFeatures", physical)
        enabled = {name: getattr(core, name) for name in _CORE_FEATURES}
        self.features.update(filter(enabled.get, enabled))
        queue = new("DeviceQueueCreateInfo", queueFamilyIndex=self.family, pQueuePriorities=[1.0])
        self.handle = create(
            "Device",
            physical,
            pNext=chain,
            pQueueCreateInfos=[queue[0]],
            ppEnabledExtensionNames=names,
            pEnabledFeatures=ffi.new("VkPhysicalDeviceFeatures*", enabled),
        )
        self._queue = fetch("vkGetDeviceQueue", self.handle, self.family, 0)[0]

    def _query(self, kind: str, struct: str) -> Any:
        """Query one struct of the adapter's. `kind` is "Features" or "Properties"."""
        answer = new(f"PhysicalDevice{struct}")
        query = new(f"PhysicalDevice{kind}2", pNext=answer)
        getattr(vk, f"vkGetPhysicalDevice{kind}2")(self.adapter.handle, query)
        return answer

    def _read_limits(self) -> Limits:
        limits = self.properties
        cores = _TYPICAL_CORES.get(self.adapter.kind, 8)
        if "VK_NV_shader_sm_builtins" in self._extensions:
            cores = self._query("Properties", "ShaderSMBuiltinsPropertiesNV").shaderSMCount
        self.subgroup_size: int = self._query("Properties", "SubgroupProperties").subgroupSize
        keeps_nan = keeps_half_nan = False
        if _FLOAT_CONTROLS in self._extensions:
            controls = self._query("Properties", "FloatControlsProperties")
            keeps_nan = controls.shaderSignedZeroInfNanPreserveFloat32
            keeps_half_nan = controls.shaderSignedZeroInfNanPreserveFloat16
        maintenance = self._query("Properties", "Maintenance3Properties")
        return Limits(
            image_2d=limits.maxImageDimension2D,
            image_3d=limits.maxImageDimension3D,
            buffer_bytes=limits.maxStorageBufferRange,
            storage_buffers=limits.maxPerStageDescriptorStorageBuffers,
            allocation_bytes=maintenance.maxMemoryAllocationSize,
            workgroups=limits.maxComputeWorkGroupCount[0],
            invocations=min(
                limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]
            ),
            shared_bytes=limits.maxComputeSharedMemorySize,
            loop_iterations=65535 if self.is_old_lavapipe else _SAFE_ITERATIONS,
            cores=cores,
            storage_8bit="storageBuffer8BitAccess" in self.features,
            storage_16bit="storageBuffer16BitAccess" in self.features,
            int64="shaderInt64" in self.features,
            float_controls=keeps_nan,
            float16=keeps_half_nan and "shaderFloat16" in self.features,
            half_stores=True,
            cooperative=self._cooperative_side(),
        )

    def _cooperative_side(self) -> int:
        needs = {"cooperativeMatrix", "vulkanMemoryModel", "shaderFloat16", "computeFullSubgroups"}
        if not self.features >= needs:
            return 0
        function = self.instance.function("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
        shapes = listed(function, self.adapter.handle)
        half, single = vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR
        wanted = (half, half, single, single, vk.VK_SCOPE_SUBGROUP_KHR)
        sides = [
            int(x.MSize)
            for x in shapes
            if x.MSize == x.NSize == x.KSize
            and (x.AType, x.BType, x.CType, x.ResultType, x.scope) == wanted
        ]
        return max((side for side in sides if side in (8, 16)), default=0)

    def memory_types(self, allowed: int, required: int, preferred: int) -> list[int]:
        """The usable memory types among the bits of `allowed`, the best first."""
        flags = self._memory_flags
        plain = (i for i, x in enumerate(flags) if not x & ~_PLAIN_MEMORY)
        usable = [i for i in plain if allowed >> i & 1 and flags[i] & required == required]
        if not usable:
            raise DeviceError("the device has no memory type that holds both buffers and images")
        return sorted(usable, key=lambda i: flags[i] & preferred != preferred)

    def submit(self, info: Any, fence: Any) -> None:
        """Run a VkSubmitInfo to its end. `fence` points to a fence of the caller's."""
        with self._queue_lock:
            check(vk.vkQueueSubmit(self._queue, 1, info, fence[0]), "vkQueueSubmit")
        try:
            if not self.is_cpu:
                self._poll(fence[0])
        finally:  # Even after Ctrl-C the work must end, before its memory is used again or freed.
            try:
                check(vk.vkWaitForFences(self.handle, 1, fence, 1, 2**64 - 1), "vkWaitForFences")
            finally:
                vk.vkResetFences(self.handle, 1, fence)
        if self.instance.messages:
            self.check_messages()

    def _poll(self, fence: Any) -> None:
        end = time.perf_counter() + _POLL_SECONDS
        while vk.vkGetFenceStatus(self.handle, fence) == vk.VK_NOT_READY:
            if time.perf_counter() > end:
                return

    def check_messages(self) -> None:
        messages, self.instance.messages = self.instance.messages, []
        if messages:
            raise ValidationError("\n".join(dict.fromkeys(messages)))

    def close(self) -> None:
        vk.vkDestroyDevice(self.handle, NULL)
        self.instance.close()
        self.check_messages()

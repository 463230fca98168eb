"""The Vulkan instance, its validation messages, and the choice of a physical device."""

from typing import Any, NamedTuple

from texeltwin.accelerated.vulkan.api import (
    NULL,
    c_string,
    check,
    fetch,
    ffi,
    listed,
    new,
    text,
    vk,
)
from texeltwin.accelerated.vulkan.loader import install_advice
from texeltwin.reference.errors import DeviceError

VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
_VULKAN_1_1, _VULKAN_1_2, _VULKAN_1_3 = (1 << 22 | minor << 12 for minor in (1, 2, 3))
# By VkPhysicalDeviceType.
_KINDS = ("other", "integrated GPU", "discrete GPU", "virtual GPU", "CPU")
_PREFERENCE = ("discrete GPU", "integrated GPU", "virtual GPU", "other", "CPU")


class Adapter(NamedTuple):
    handle: Any
    name: str
    kind: str
    # A pointer to its VkPhysicalDeviceProperties.
    properties: Any

    @property
    def description(self) -> str:
        return f"{self.name} ({self.kind})"

    @property
    def driver(self) -> str:
        """The driver's own text for its version or, before Vulkan 1.2, its number."""
        if self.properties.apiVersion < _VULKAN_1_2:
            return str(self.properties.driverVersion)
        driver = new("PhysicalDeviceDriverProperties")
        vk.vkGetPhysicalDeviceProperties2(
            self.handle, new("PhysicalDeviceProperties2", pNext=driver)
        )
        return text(driver.driverInfo)


def _extensions(layer: Any) -> set[str]:
    found = listed(vk.vkEnumerateInstanceExtensionProperties, layer)
    return {text(x.extensionName) for x in found}


def _validation_settings() -> tuple[list[str], Any]:
    """The extensions to enable, and a struct to chain."""
    names, settings = ["VK_EXT_debug_utils", "VK_EXT_validation_features"], NULL
    if "VK_EXT_layer_settings" in _extensions(layer := c_string(VALIDATION_LAYER)):
        names.append("VK_EXT_layer_settings")
        # Recent layers ignore what shaders read and write unless this is set.
        key, on = c_string("syncval_shader_accesses_heuristic"), ffi.new("VkBool32*", 1)
        setting = (layer, key, vk.VK_LAYER_SETTING_TYPE_BOOL32_EXT, 1, on)
        settings = new("LayerSettingsCreateInfoEXT", pSettings=[setting])
    checks = [vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT]
    return names, new("ValidationFeaturesEXT", pNext=settings, pEnabledValidationFeatures=checks)


class Instance:
    def __init__(self, validate: bool = False) -> None:
        self.messages: list[str] = []
        self._messenger = None
        # The loader lists MoltenVK only to an instance that enables this extension.
        portable = _extensions(NULL) & {"VK_KHR_portability_enumeration"}
        debugging, settings = _validation_settings() if validate else ([], NULL)
        info = new(
            "InstanceCreateInfo",
            pNext=settings,
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portable else 0,
            pApplicationInfo=new("ApplicationInfo", apiVersion=_VULKAN_1_3),
            ppEnabledLayerNames=[VALIDATION_LAYER] if validate else [],
            ppEnabledExtensionNames=[*portable, *debugging],
        )
        handle = ffi.new("VkInstance*")
        result = vk.vkCreateInstance(info, NULL, handle)
        if result == vk.VK_ERROR_LAYER_NOT_PRESENT:
            raise DeviceError(f"{VALIDATION_LAYER} is missing: install vulkan-validationlayers")
        if result == vk.VK_ERROR_INCOMPATIBLE_DRIVER:
            raise DeviceError(f"no Vulkan driver is installed. {install_advice()}")
        check(result, "vkCreateInstance")
        self.handle = handle[0]
        if validate:
            self._listen()

    def function(self, name: str) -> Any:
        return ffi.cast(f"PFN_{name}", vk.vkGetInstanceProcAddr(self.handle, name.encode()))

    def _listen(self) -> None:
        def receive(_severity: int, _kind: int, data: Any, _user: Any) -> int:
            self.messages.append(text(data.pMessage))
            return 0

        self._callback = ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", receive)
        info = new(
            "DebugUtilsMessengerCreateInfoEXT",
            messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
            pfnUserCallback=self._callback,
        )
        messenger = ffi.new("VkDebugUtilsMessengerEXT*")
        name = "vkCreateDebugUtilsMessengerEXT"
        check(self.function(name)(self.handle, info, NULL, messenger), name)
        self._messenger = messenger[0]

    def adapters(self) -> list[Adapter]:
        """The devices with Vulkan 1.1 or later, the best first."""
        found = []
        for handle in listed(vk.vkEnumeratePhysicalDevices, self.handle):
            info = fetch("vkGetPhysicalDeviceProperties", handle)
            if info.apiVersion >= _VULKAN_1_1:
                found.append(Adapter(handle, text(info.deviceName), _KINDS[info.deviceType], info))
        if not found:
            raise DeviceError(f"no driver has a Vulkan 1.1 device. {install_advice()}")
        return sorted(found, key=lambda adapter: _PREFERENCE.index(adapter.kind))

    def choose(self, wanted: int | str | None) -> Adapter:
        """The device with this index in `adapters`, or with this text in its description."""
        adapters, key = self.adapters(), str(wanted or 0).lower()
        if key.isdecimal() and int(key) < len(adapters):
            return adapters[int(key)]
        for adapter in adapters:
            if key in adapter.description.lower() and len(key) > 1:
                return adapter
        known = "; ".join(f"{i}: {adapter.description}" for i, adapter in enumerate(adapters))
        raise DeviceError(f"no device matches {wanted!r}. The devices are {known}")

    def close(self) -> None:
        if self._messenger:
            self.function("vkDestroyDebugUtilsMessengerEXT")(self.handle, self._messenger, NULL)
        vk.vkDestroyInstance(self.handle, NULL)

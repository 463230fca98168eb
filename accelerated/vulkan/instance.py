"""The Vulkan instance, its validation messages, and the choice of a physical device."""

from typing import Any, NamedTuple

from texeltwin.accelerated.vulkan.api import NULL, api_version, check, ffi, listed, new, text, vk
from texeltwin.accelerated.vulkan.loader import install_advice
from texeltwin.reference.errors import DeviceError

VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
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


def names_array(names: list[str]) -> tuple[Any, list[Any]]:
    """A `char**`, and the strings that must outlive it."""
    strings = [ffi.new("char[]", name.encode()) for name in names]
    return ffi.new("char*[]", strings), strings


def _extensions(layer: Any) -> set[str]:
    found = listed(vk.vkEnumerateInstanceExtensionProperties, "VkExtensionProperties", layer)
    return {text(x.extensionName) for x in found}


def _validation_settings() -> tuple[list[str], list[Any]]:
    """The extensions to enable, and a struct to chain, followed by all that it points to."""
    names = ["VK_EXT_debug_utils", "VK_EXT_validation_features"]
    synchronization = vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT
    checks = ffi.new("VkValidationFeatureEnableEXT[]", [synchronization])
    features = new(
        "ValidationFeaturesEXT", enabledValidationFeatureCount=1, pEnabledValidationFeatures=checks
    )
    # Recent layers ignore what shaders read and write unless this is set.
    _, (layer, key) = names_array([VALIDATION_LAYER, "syncval_shader_accesses_heuristic"])
    on = ffi.new("VkBool32*", 1)
    setting = ffi.new(
        "VkLayerSettingEXT*", (layer, key, vk.VK_LAYER_SETTING_TYPE_BOOL32_EXT, 1, on)
    )
    settings = new("LayerSettingsCreateInfoEXT", settingCount=1, pSettings=setting)
    if "VK_EXT_layer_settings" in _extensions(layer):
        names.append("VK_EXT_layer_settings")
        features.pNext = settings
    return names, [features, checks, settings, setting, layer, key, on]


class Instance:
    def __init__(self, validate: bool = False) -> None:
        self.messages: list[str] = []
        self._messenger = None
        # The loader lists MoltenVK only to an instance that enables this extension.
        portable = _extensions(NULL) & {"VK_KHR_portability_enumeration"}
        debugging, structs = _validation_settings() if validate else ([], [NULL])
        extensions, _strings = names_array([*portable, *debugging])
        layers, _layer = names_array([VALIDATION_LAYER] if validate else [])
        application = new("ApplicationInfo", apiVersion=api_version(1, 3))
        info = new(
            "InstanceCreateInfo",
            pNext=structs[0],
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portable else 0,
            pApplicationInfo=application,
            enabledLayerCount=len(layers),
            ppEnabledLayerNames=layers,
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=extensions,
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
        for handle in listed(vk.vkEnumeratePhysicalDevices, "VkPhysicalDevice", self.handle):
            info = ffi.new("VkPhysicalDeviceProperties*")
            vk.vkGetPhysicalDeviceProperties(handle, info)
            if info.apiVersion >= api_version(1, 1):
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

"""The Vulkan twin."""

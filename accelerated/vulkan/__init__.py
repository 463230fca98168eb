"""Vulkan's handles: device, memory, descriptors, pipelines and commands. No graph is known here."""

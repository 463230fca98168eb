"""Graphs from PyTorch modules and exported programs."""

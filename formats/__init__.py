"""Graphs from and to files."""

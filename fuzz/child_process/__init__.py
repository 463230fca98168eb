"""Runs a backend in a child process, so that a crash or a hang is one more finding."""

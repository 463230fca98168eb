"""Compiles, runs and closes models over and over, and shows what the process holds meanwhile.

    python -m benchmarks.leaks --cycles 5000

Vulkan objects are counted as the calls that make one, less those that destroy one.
"""

import argparse
import re
from collections import Counter

import numpy as np
import psutil
import torch
from torch import nn

import texeltwin as tt
from texeltwin.accelerated.vulkan import api

objects = Counter()


class Counting:
    """The Vulkan library. Descriptor sets and command buffers go with their pools."""

    def __init__(self, lib):
        self._lib = lib

    def __getattr__(self, name):
        function = getattr(self._lib, name)
        match = re.fullmatch(r"vk(Create|Allocate|Destroy|Free)(?:Compute)?(\w+?)s?", name)
        if not match or match[2] in ("DescriptorSet", "CommandBuffer"):
            return function

        def counted(*arguments):
            makes = match[1] in ("Create", "Allocate")
            objects[match[2]] += 1 if makes else -bool(arguments[-2])
            return function(*arguments)

        return counted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=5000)
    cycles = parser.parse_args().cycles
    api.vk = Counting(api.vk)  # Before the modules that use it are imported.
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Linear(14, 5), nn.Softmax(1)).eval()
    batch = {0: torch.export.Dim("batch", max=4)}
    graph = tt.from_torch(module, (torch.randn(2, 3, 16, 16),), dynamic_shapes=(batch,))
    process = psutil.Process()
    print("| Cycles | Resident MB | Vulkan objects | Files | Threads |\n|---|---|---|---|---|")
    for cycle in range(1, cycles + 1):
        with tt.compile(graph, storage=("buffer", "texture_3d")[cycle % 2]) as model:
            model(np.ones((1 + cycle % 4, 3, 16, 16), "float32"))
        if cycle == 100 or cycle % (cycles // 5) == 0:
            held = (process.memory_info().rss >> 20, objects.total(), process.num_fds())
            row = map(str, (cycle, *held, process.num_threads()))
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()

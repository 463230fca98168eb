"""Times what surrounds the shaders: changing shape, compiling, and the memory for activations.

python -m benchmarks.overheads
"""

import statistics
import time

import torch

import texeltwin as tt
from benchmarks.networks import network
from benchmarks.timing import median_seconds
from texeltwin.accelerated.lowering.gemm import tuning
from texeltwin.accelerated.runtime.backend import VulkanBackend
from texeltwin.accelerated.vulkan.memory import Use
from texeltwin.backends.registry import Target, open_backend
from texeltwin.reference import Options


def seconds(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def resizing():
    module, x = network("minilm")
    model = tt.compile(
        tt.from_torch(module, (x,), dynamic_shapes=({1: torch.export.Dim("n", max=256)},))
    )
    pipelines = open_backend(Target()).pipelines
    arrays, before = [torch.randn(1, n, 384).numpy() for n in range(3, 256, 3)], pipelines.created
    median_seconds(lambda: model(x.numpy()))
    extra = [
        seconds(model, array) - min(seconds(model, array) for _ in range(3)) for array in arrays
    ]
    compiled = pipelines.created - before
    print(f"a new shape adds {1e3 * statistics.median(extra):.1f} ms, with {compiled} new shaders")
    # Each shape twice in a row, so that drift affects both kinds of call alike.
    times = [[seconds(model, array) for _ in range(2)] for array in arrays[:2] * 1000]
    extra = [changed - same for changed, same in times]
    print(f"a shape seen before adds {1e6 * statistics.median(extra):.0f} us")


def compiling_and_memory():
    for name in ("resnet50", "resnet18", "mobilenet_v2", "vit_s16", "minilm", "unet"):
        module, x = network(name)
        graph = tt.from_torch(module, (x,))
        first = seconds(tt.compile, graph)
        # As in a new process, it has no pipelines in memory and has chosen no tiles.
        backend = VulkanBackend()
        tuning.best_tile.cache_clear()
        start = time.perf_counter()
        program = backend.compile(graph, Options())
        warm = time.perf_counter() - start
        ratio = program.memory.heaps[Use.DEVICE].nbytes / program.memory.peak_bytes
        print(f"{name}: compiles in {first:.2f} s, then from the disk caches in {warm:.2f} s")
        print(f"{name}: activations take {ratio:.2f} times their peak")
        backend.close()


if __name__ == "__main__":
    print(open_backend(Target()).description)
    resizing()
    compiling_and_memory()

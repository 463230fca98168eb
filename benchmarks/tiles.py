"""Times many tiles on many products, and shows how far the chosen tile is from the best.

    python -m benchmarks.tiles [--json FILE]

`benchmarks.tile_fit` fits the cost model to that file. All the processes compile first and then
take turns, since an idle or shared GPU gives times that are far off.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
from pathlib import Path

import numpy as np

from benchmarks.timing import median_seconds
from texeltwin.accelerated.lowering.gemm.cost import nanoseconds
from texeltwin.accelerated.lowering.gemm.tiles import Product
from texeltwin.accelerated.lowering.gemm.tuning import Budget, families
from texeltwin.accelerated.lowering.profile import H200_WEIGHTS
from texeltwin.backends.registry import Target, open_backend
from texeltwin.reference import Graph, Node, Options, Placement

# Input channels, output channels, kernel side, image side.
SHAPES = [
    (64, 64, 3, 56), (128, 128, 3, 28), (256, 256, 3, 14), (512, 512, 3, 7), (64, 256, 1, 56),
    (512, 128, 1, 28), (256, 1024, 1, 14), (2048, 512, 1, 7), (16, 96, 1, 112), (144, 24, 1, 56),
    (576, 96, 1, 14), (384, 1152, 1, 14), (1536, 384, 1, 11), (384, 384, 1, 11), (2048, 1000, 1, 1),
    (128, 128, 3, 112), (768, 3072, 1, 28), (2048, 4096, 1, 64), (4, 64, 7, 112), (160, 960, 1, 7),
    (256, 256, 3, 56), (64, 256, 1, 224), (1024, 256, 1, 56), (128, 512, 1, 28),
    (384, 1536, 1, 45), (1536, 384, 1, 45), (512, 512, 3, 28), (96, 24, 1, 56), (32, 192, 1, 28),
]  # fmt: skip
# In a model, a layer may find its code and its weights in the cache, or only its code, or neither.
WEIGHTS_READ = ("w", "other", "other")


def graph_of(shape, dtype, variants):
    """For each variant: a read that empties the cache, an input, and the convolutions to time."""
    inputs, outputs, kernel, side = shape
    rng, weight = np.random.default_rng(0), (outputs, inputs, kernel, kernel)
    sizes = {"x": (1, inputs, side, side), "w": weight, "other": weight, "b": (outputs,)}
    constants = {name: rng.random(size, np.float32).astype(dtype) for name, size in sizes.items()}
    attrs = {"stride": (1, 1), "padding": (kernel // 2,) * 2, "dilation": (1, 1), "groups": 1}
    attrs |= {"transposed": False, "output_padding": (0, 0)}
    nodes = [Node("full", (1.0,), "large", {"shape": (2**13, 2**12), "dtype": "float32"})]
    chosen = {}
    for i, variant in enumerate(variants):
        nodes.append(Node("amax", ("large",), f"read{i}", {"dims": (1,), "keepdim": False}))
        nodes.append(Node("neg", ("x",), f"x{i}"))
        for j, name in enumerate(WEIGHTS_READ):
            nodes.append(Node("convolution", (f"x{i}", name, "b"), f"sums{i}.{j}", attrs))
            nodes.append(Node("relu", (f"sums{i}.{j}",), f"y{i}.{j}"))
            if variant is not None:
                chosen[f"sums{i}.{j}"] = variant
    graph = Graph((), tuple(nodes), (), constants, placements={"x": Placement("buffer", 2)})
    return graph, Options(variants=chosen)


def seconds_of(program):
    runs = [[x.duration for x in program.profile([]) if x.name[0] == "y"] for _ in range(3)]
    return np.median(runs, 0).reshape(-1, len(WEIGHTS_READ)).mean(1).tolist()


def serve(pipe, tasks):
    programs = [open_backend(Target()).compile(*graph_of(*task)) for task in tasks]
    pipe.send("ready")
    pipe.recv()
    median_seconds(lambda: programs[0].run([]), calls=5)  # This raises the GPU's clocks.
    pipe.send([seconds_of(program) for program in programs])
    signal.pause()  # Closing now would disturb the next process's turn.


def candidates(product, dtype, count):
    """(variant, tile) for each family's likely tiles, and for others to keep the model honest."""
    device = open_backend(Target()).device
    limits = device.limits
    side = limits.cooperative if dtype == "float16" else 0
    kinds = families(
        Budget(limits.invocations, limits.shared_bytes, device.subgroup_size, side, True)
    )
    for number, family in enumerate(kinds):
        small = [i for i, tile in enumerate(family) if tile.rows * tile.columns <= 16]
        ranked = sorted(
            small, key=lambda i: nanoseconds(family[i], product, limits.cores, H200_WEIGHTS)
        )
        share = count // (1 if number == len(kinds) - 1 else 3 if dtype == "float32" else 10)
        for i in ranked[: share // 2] + random.sample(ranked[share // 2 : 3 * share], share // 2):
            # A variant's digits are the choices that a lowering makes: tuned or not comes first.
            yield 4 * (number + len(kinds) * i), family[i]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--tiles", type=int, default=40, help="how many to try on each product")
    options = parser.parse_args()
    problems, tasks, cores = [], [], open_backend(Target()).device.limits.cores
    for dtype, shape in [(dtype, shape) for dtype in ("float32", "float16") for shape in SHAPES]:
        inputs, outputs, kernel, side = shape
        product = Product(1, side * side, outputs, kernel * kernel * inputs // 4)
        variants, tiles = zip(*candidates(product, dtype, options.tiles))
        problems.append(
            {"dtype": dtype, "shape": shape, "product": product, "cores": cores, "tiles": tiles}
        )
        tasks.append((shape, dtype, (None, *variants)))
    context, count = multiprocessing.get_context("spawn"), min(os.cpu_count(), len(tasks))
    pipes = [context.Pipe() for _ in range(count)]
    for i, (_, theirs) in enumerate(pipes):
        context.Process(target=serve, args=(theirs, tasks[i::count]), daemon=True).start()
        theirs.close()
    times = [None] * len(tasks)
    for pipe, _ in pipes:
        pipe.recv()
    for i, (pipe, _) in enumerate(pipes):
        pipe.send("go")
        times[i::count] = pipe.recv()
    for problem, (chosen, *seconds) in zip(problems, times):
        problem["seconds"] = seconds
        best, tile = min(zip(seconds, problem["tiles"]))
        rate = 8e-12 * np.prod(problem["product"], dtype=float) / best
        result = f"chosen {1e6 * chosen:.1f} us, best {1e6 * best:.1f} us, {rate:.0f} TFLOP/s"
        print(f"{problem['dtype']} {problem['shape']}: {result}, {tuple(tile)}")
    if options.json:
        options.json.write_text(json.dumps(problems))


if __name__ == "__main__":
    main()

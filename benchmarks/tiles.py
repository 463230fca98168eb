"""Times many tiles on many products, and shows how far the chosen tile is from the best.

    python -m benchmarks.tiles [--json FILE]

This is the data that the cost models in accelerated/ops/tiles.py are fitted to.
"""

import argparse
import json
import multiprocessing
import random
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from texeltwin.accelerated.ops.tiles import Product, candidates
from texeltwin.backends.registry import Target, open_backend
from texeltwin.reference import Graph, Input, Node, Options

# Input channels, output channels, kernel side, image side.
SHAPES = [
    (64, 64, 3, 56), (128, 128, 3, 28), (256, 256, 3, 14), (512, 512, 3, 7), (64, 256, 1, 56),
    (512, 128, 1, 28), (256, 1024, 1, 14), (2048, 512, 1, 7), (16, 96, 1, 112), (144, 24, 1, 56),
    (576, 96, 1, 14), (384, 1152, 1, 14), (1536, 384, 1, 11), (384, 384, 1, 11), (2048, 1000, 1, 1),
    (128, 128, 3, 112), (768, 3072, 1, 56), (4096, 4096, 1, 64),
]  # fmt: skip
CHOICES_BEFORE_TILE = 4


def graph_of(shape, dtype):
    inputs, outputs, kernel, side = shape
    rng = np.random.default_rng(0)
    constants = {"w": rng.random((outputs, inputs, kernel, kernel), np.float32), "b": np.ones(outputs)}
    attrs = {"stride": (1, 1), "padding": (kernel // 2,) * 2, "dilation": (1, 1), "groups": 1}
    attrs |= {"transposed": False, "output_padding": (0, 0)}
    nodes = (Node("convolution", ("x", "w", "b"), "c", attrs), Node("relu", ("c",), "y"))
    x = rng.random((1, inputs, side, side), np.float32).astype(dtype)
    constants = {name: array.astype(dtype) for name, array in constants.items()}
    return Graph((Input("x", dtype, x.shape),), nodes, ("y",), constants), x


def share(lock):
    global LOCK
    LOCK = lock


def measure(task):
    shape, dtype, numbers = task
    graph, x = graph_of(shape, dtype)
    times = []
    for number in numbers:
        variants = {} if number is None else {"c": CHOICES_BEFORE_TILE * number}
        with closing(open_backend(Target()).compile(graph, Options(variants=variants))) as program, LOCK:
            runs = [program.profile([x]) for _ in range(2)]
        times.append(min(t.duration for run in runs for t in run if "tiled" in t.shader))
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--tiles", type=int, default=48, help="how many to try on each product")
    options = parser.parse_args()
    device = open_backend(Target()).device
    limits = device.limits
    scheduler = SimpleNamespace(subgroup=device.subgroup_size)
    step = SimpleNamespace(limits=limits, max_workgroup=limits.invocations, specialized=True, scheduler=scheduler)
    context, records = multiprocessing.get_context("spawn"), []
    with context.Pool(initializer=share, initargs=(context.Lock(),)) as pool:
        pending = []
        for dtype, shape in [(dtype, shape) for dtype in ("float32", "float16") for shape in SHAPES]:
            inputs, outputs, kernel, side = shape
            product = Product(1, side * side, outputs, kernel * kernel * inputs // 4)
            tiles = candidates(step, dtype == "float16")
            first = len(candidates(step, False)) if dtype == "float16" and limits.cooperative else 0
            ranked = sorted(range(first, len(tiles)), key=lambda i: tiles[i].cycles(product, limits.cores))
            # The likely ones, and a sample of the others to keep the model honest.
            count = options.tiles // (4 if side * side * inputs * outputs > 2**32 else 1)
            likely, others = ranked[: count // 2], ranked[count // 2 : 3 * count]
            numbers = [None, *likely, *random.sample(others, min(count // 2, len(others)))]
            tasks = [(shape, dtype, numbers[i : i + 7]) for i in range(0, len(numbers), 7)]
            pending.append((dtype, shape, product, [tiles[i] for i in numbers[1:]], pool.map_async(measure, tasks)))
        for dtype, shape, product, tiles, answer in pending:
            chosen, *times = [time for times in answer.get() for time in times]
            best, tile = min(zip(times, map(tuple, tiles)))
            rate = 8e-12 * product.rows * product.columns * product.steps / best
            print(f"{dtype} {shape}: chosen {1e6 * chosen:.1f} us, best {1e6 * best:.1f} us, {rate:.0f} TFLOP/s {tile}", flush=True)
            records.append({"dtype": dtype, "product": product, "tiles": tiles, "seconds": times})
            if options.json:
                options.json.write_text(json.dumps(records))


if __name__ == "__main__":
    main()

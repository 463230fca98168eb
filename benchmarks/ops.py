"""Times single ops on large inputs, in buffers and in textures, beside PyTorch on CUDA.

    python -m benchmarks.ops [--only softmax,add]

Times are the device's own, without staging. Bandwidth counts each input and output once, as a share
of what a CUDA copy of 512 MB moves on the same card.
"""

import argparse
import statistics

import numpy as np
import torch
from torch.nn import functional as F

import texeltwin as tt

BIG, IMAGE, SQUARE = (16, 1024, 4096), (16, 128, 128, 128), (4096, 4096)
HALVES = torch.randn(1024, 4096).half().repeat(32, 1)


def indices(size, *shape):
    return torch.randint(size, shape)


# A function, and its operands: tensors, or the shapes of random ones.
OPS = {
    "add": (torch.add, BIG, BIG),
    "add broadcast": (torch.add, BIG, BIG[-1:]),
    "gelu": (F.gelu, BIG),
    "sin": (torch.sin, BIG),
    "pow": (torch.pow, BIG, BIG),
    "remainder": (torch.remainder, BIG, BIG),
    "cast": (lambda x: x.half(), BIG),
    "softmax": (lambda x: x.softmax(-1), BIG),
    "softmax, middle dim": (lambda x: x.softmax(1), BIG),
    "softmax, short rows": (lambda x: x.softmax(-1), (2**20, 64)),
    "softmax, long rows": (lambda x: x.softmax(-1), (2048, 32000)),
    "softmax fp16": (lambda x: x.softmax(-1), HALVES),
    "layer_norm fp16": (lambda x: F.layer_norm(x, x.shape[-1:]), HALVES),
    "layer_norm": (lambda x: F.layer_norm(x, x.shape[-1:]), BIG),
    "sum": (lambda x: x.sum(-1), BIG),
    "sum, middle dim": (lambda x: x.sum(1), BIG),
    "sum, short rows": (lambda x: x.sum(-1), (2**20, 64)),
    "sum, all": (torch.sum, BIG),
    "amax": (lambda x: x.amax(-1), BIG),
    "argmax": (lambda x: x.argmax(-1), BIG),
    "var": (lambda x: x.var(-1), BIG),
    "var, middle dim": (lambda x: x.var(1), BIG),
    "cumsum": (lambda x: x.cumsum(-1), BIG),
    "transpose, then relu": (lambda x: x.mT.reshape(16, 1024, 4096).relu(), BIG),
    "cat": (lambda a, b: torch.cat([a, b], 1), BIG, BIG),
    "pad": (lambda x: F.pad(x, (1, 1, 1, 1)), IMAGE),
    "embedding": (lambda x, i: F.embedding(i, x), SQUARE, indices(4096, 4, 2048)),
    "gather": (lambda x, i: x.gather(1, i), SQUARE, indices(4096, *SQUARE)),
    "scatter_add": (lambda x, i: x.scatter_add(1, i, x), SQUARE, indices(4096, *SQUARE)),
    "max_pool2d": (lambda x: F.max_pool2d(x, 3, 2, 1), IMAGE),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 2), IMAGE),
    "upsample_bilinear2d": (lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), IMAGE),
    "grid_sample": (
        lambda x, g: F.grid_sample(x, g, align_corners=False),
        IMAGE,
        (16, 128, 128, 2),
    ),
    "conv 3x3": (lambda x, w: F.conv2d(x, w, padding=1), IMAGE, (128, 128, 3, 3)),
    "conv depthwise": (lambda x, w: F.conv2d(x, w, padding=1, groups=128), IMAGE, (128, 1, 3, 3)),
    "conv transposed": (lambda x, w: F.conv_transpose2d(x, w, stride=2), IMAGE, (128, 32, 2, 2)),
    "attention": (F.scaled_dot_product_attention, *[(4, 16, 1024, 64)] * 3),
    "matmul": (torch.matmul, SQUARE, SQUARE),
    "matmul fp16": (torch.matmul, *[torch.randn(SQUARE).half()] * 2),
}


def cuda_seconds(function, tensors):
    tensors, times = [x.cuda() for x in tensors], []
    for _ in range(12):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        result = function(*tensors)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times[2:]), result.cpu().numpy()


def vulkan_seconds(graph, arrays, storage, want):
    with tt.compile(graph, storage=storage) as model:
        (got,) = model(*arrays)
        sample = slice(None, None, 997)  # Comparing all would take longer than the whole sweep.
        np.testing.assert_allclose(got.ravel()[sample], want.ravel()[sample], rtol=1e-2, atol=1e-2)
        timings = model.program.profile(arrays)
    return sum(x.duration for x in timings[len(arrays) : -1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(name.split()[0].strip(",") for name in OPS))
    only = parser.parse_args().only.split(",")
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    ceiling = 2 * 2**29 / cuda_seconds(torch.clone, [torch.zeros(2**27)])[0]
    print(f"{torch.cuda.get_device_name()}: a copy moves {ceiling / 1e12:.2f} TB/s\n")
    print("| Op | CUDA, us | Buffer, us | Texture, us | Bandwidth |\n|---|---|---|---|---|")
    for name, (function, *operands) in OPS.items():
        if name.split()[0].strip(",") not in only:
            continue
        tensors = [
            x.clone() if torch.is_tensor(x) else torch.randn(x, device="cuda").cpu()
            for x in operands
        ]
        graph, arrays = tt.from_torch(function, tuple(tensors)), [x.numpy() for x in tensors]
        cuda, want = cuda_seconds(function, tensors)
        buffer, texture = (vulkan_seconds(graph, arrays, x, want) for x in ("buffer", "texture_3d"))
        rate = f"{sum(x.nbytes for x in (*arrays, want)) / buffer / ceiling:.0%}"
        if name.startswith("matmul"):
            rate = f"{2 * 4096**3 / buffer / 1e12:.0f} TFLOP/s"
        print(
            f"| {name} | {cuda * 1e6:.0f} | {buffer * 1e6:.0f} | {texture * 1e6:.0f} | {rate} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""Makes tests/data/exported with ExecuTorch's own exporter: what the corpus has no sample of.

Run `python tests/exported.py` with the `executorch` wheel. The answers are eager PyTorch's.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.export import Dim, export
from torch.nn import functional as F

FOLDER = Path(__file__).parent / "data" / "exported"


class Net(nn.Module):
    def __init__(self, function, *layers, **buffers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def each_layer(*layers):
    return Net(lambda m, x: tuple(layer(x) for layer in m.layers), *layers)


def elementwise(_, x, y):
    size = x.abs() + 0.5
    unary = (x.ceil, x.floor, x.neg, x.cos, x.sin, x.exp, x.tanh, x.sigmoid, size.log, size.sqrt)
    rest = F.gelu(x), F.hardswish(x), F.elu(x, 0.7), F.leaky_relu(x, 0.2), size.rsqrt(), x**2
    binary = x - y, x / size, torch.maximum(x, y), torch.minimum(x, y), x.clamp(-0.5, 0.25)
    return (*(f() for f in unary), *rest, *binary)


def shapes(_, x, y):
    joins = (torch.cat([x, y, x * 2, y + 1, x - y][:count], 1) for count in (2, 3, 4, 5))
    moved = x[:, 1:, -3:], F.pad(x, (1, 2, 0, 1), value=1.5), x.permute(2, 0, 1).reshape(5, -1)
    return (*joins, *moved, torch.bmm(x, y.transpose(1, 2)), x.unsqueeze(-1).relu())


def pools(_, x):
    return (
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_pool2d(x, (2, 3), (1, 2), dilation=(2, 1)),
        F.avg_pool2d(x, (3, 2), (2, 1), (1, 0), count_include_pad=False),
        x.amax(2, keepdim=True),
        x.mean((2, 3), keepdim=True),
        F.interpolate(x, (9, 5), mode="bilinear"),
        F.interpolate(x, (4, 11), mode="bilinear", align_corners=True),
    )


def kernels(m, x, index):
    return (
        *x.max(1),
        *x.split([1, 3], 1),
        *m.layers[0](x).unbind(0),
        F.max_pool2d(x, 2),
        x.sum(1, dtype=torch.float32) * 0.5,
        x.mean((0, 2)),
        x.var(1),
        x[:, index].to(torch.int32),
        torch.where(x > 0, x, torch.full_like(x, 2.5)),
        torch.div(x, 0.3, rounding_mode="floor") + torch.arange(5),
        torch.stack([x, x]).any(0),
        m.table[index],
    )


def cache(m, x, position):
    m.cache.index_copy_(0, position, x)
    return m.cache.sum(0) + 1


def prefix(_, x, count):
    end = count[0].item()
    torch._check(end >= 1)
    torch._check(end <= x.shape[0])
    return x[:end].relu() * 2


def rows(_, x):
    return x.reshape(x.shape[0] * 2, -1)[1:].sigmoid() + 1


def _cases():
    """Each one's delegate, module, the inputs of its runs, and any dynamic shapes."""
    r, t = torch.randn, torch.tensor
    convs = each_layer(
        nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), groups=2),
        nn.Conv2d(4, 8, 3, dilation=(1, 2), padding=2, groups=4, bias=False),
        nn.ConvTranspose2d(4, 6, (3, 2), (2, 3), (1, 0), groups=2),
        nn.ConvTranspose2d(4, 3, 2, 2),
        nn.PReLU(4),
    )
    half = nn.Sequential(nn.Conv2d(2, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2)).half()
    last = r(1, 3, 4, 5).to(memory_format=torch.channels_last)
    portable = Net(kernels, nn.LayerNorm(5), table=r(4, 2))
    writes = [(r(1, 3), t([at])) for at in (2, 0, 2)]
    batch = (({0: Dim("n", min=2, max=6)},),)
    return {
        "xnnpack-elementwise": ("xnnpack", Net(elementwise), [(r(3, 5), r(5))]),
        "xnnpack-shapes": ("xnnpack", Net(shapes), [(r(2, 3, 5), r(2, 3, 5))]),
        "xnnpack-pools": ("xnnpack", Net(pools), [(r(2, 3, 6, 8),)]),
        "xnnpack-convs": ("xnnpack", convs, [(r(2, 4, 5, 6),)]),
        "xnnpack-conv1d": ("xnnpack", nn.Conv1d(3, 2, 3, 2, 1), [(r(1, 3, 7),)]),
        "xnnpack-fp16": ("xnnpack", half, [(r(1, 2, 3, 3).half(),)]),
        "xnnpack-rank0": ("xnnpack", Net(lambda _, x, y: x * y + x), [(r(()), r(()))]),
        "xnnpack-channels_last": ("xnnpack", nn.Conv2d(3, 2, 2), [(last,)]),
        "portable-kernels": (None, portable, [(r(2, 4, 5) * 3, t([3, 0]))]),
        "portable-cache": (None, Net(cache, cache=torch.zeros(4, 3)), writes),
        "portable-dynamic": (None, Net(rows), [(r(n, 4),) for n in (4, 2, 6)], batch),
        "vulkan-cache": ("vulkan", Net(cache, cache=torch.zeros(4, 3)), writes),
        "vulkan-prefix": ("vulkan", Net(prefix), [(r(6, 3), t([n])) for n in (2, 6, 1)]),
    }


def _program(delegate, methods):
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    partitioner = {"xnnpack": XnnpackPartitioner, "vulkan": VulkanPartitioner}.get(delegate)
    lowered = to_edge_transform_and_lower(methods, partitioner=partitioner and [partitioner()])
    return lowered.to_executorch().buffer


def _save(name, delegate, module, runs, dynamic=None):
    (FOLDER / name).mkdir(parents=True)
    program = export(module.eval(), runs[0], dynamic_shapes=dynamic)
    (FOLDER / name / "model.pte").write_bytes(_program(delegate, program))
    arrays = {}
    for number, inputs in enumerate(runs):
        outputs = module(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        for side, tensors in (("in", inputs), ("out", outputs)):
            arrays |= {f"run{number}_{side}{i}": x.numpy(force=True) for i, x in enumerate(tensors)}
    np.savez(FOLDER / name / "io.npz", **arrays)
    half = runs[0][0].dtype == torch.float16
    return {"name": name, "rtol": 5e-3 if half else 1e-4, "atol": 2e-3 if half else 2e-5}


def main():
    torch.manual_seed(0)
    shutil.rmtree(FOLDER, ignore_errors=True)
    index = [_save(name, *case) for name, case in _cases().items()]
    (FOLDER / "index.json").write_text(json.dumps({"cases": index}, indent=1) + "\n")
    x = (torch.ones(3),)
    functions = {"double": lambda _, x: x + x, "negate": lambda _, x: -x}
    methods = {name: export(Net(function), x) for name, function in functions.items()}
    (FOLDER / "methods.pte").write_bytes(_program("vulkan", methods))
    lacking = export(Net(lambda _, x: (x.topk(2)[0].relu(), x.prod() + 1)), x)
    (FOLDER / "unsupported.pte").write_bytes(_program("xnnpack", lacking))
    branch = Net(lambda _, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    (FOLDER / "cond.pte").write_bytes(_program(None, export(branch, x)))


if __name__ == "__main__":
    main()

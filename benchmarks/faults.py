"""Plants faults that shipped in other GPU backends, and has the default campaign look for each.

    python -m benchmarks.faults [--only padding]

Each is planted in a copy of the package, in the shaders or in the Python that drives them.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import texeltwin

PACKAGE = Path(texeltwin.__file__).parent
_APPLY = "if (lane < count) result[lane] = apply(a[lane], b[lane], c[lane]);"
_ALLOCATE = "meta, order = self.metas[name],"
_AT_BOUND = "meta, order = (self.graph.bounds if {} else self.metas)[name],"

# By name: where it shipped, then triples of a file, a piece of it, and what to put in its place.
FAULTS = {
    "padding lanes are masked by multiplying": (
        "ExecuTorch 006c2bb911", "shaders/tensor.glsl",
        "return mix(X_Texel(0), texel, lanes_below(count));", "return texel * X_Texel(lanes_below(count));",
    ),
    "a comparison collapses four lanes into one": (
        "ExecuTorch 00e7986ed1", "shaders/elementwise.comp",
        "  return result;", "#ifdef op_gt_NUMBER\n  result = ivec4(all(bvec4(result)));\n#endif\n  return result;",
    ),
    "hardswish takes lane 3 from lane 2": (
        "ExecuTorch ebff33c0ee", "shaders/elementwise.comp",
        _APPLY, f"\n#ifdef op_hardswish_NUMBER\nif (op == op_hardswish_NUMBER) a.w = a.z;\n#endif\n{_APPLY}",
    ),
    "a rank-2 dispatch is sized as empty": (
        "ExecuTorch be2c28ec0f", "accelerated/lowering/each.py",
        "ceil_div(texels.total, ctx.workgroup)",
        "ceil_div(texels.total, ctx.workgroup) * ('second' not in inputs or len(y.sizes) != 2)",
    ),
    "staging ignores a buffer's strides": (
        "ExecuTorch 728a29ded2", "accelerated/lowering/each.py",
        "x.strides == y.strides", "(x.strides == y.strides or (shader == 'copy' and x.is_dense))",
    ),
    "a reduction over two dims cannot have one packed": (
        "ExecuTorch 3f0896a5d9", "accelerated/lowering/rows.py",
        "    options = [1 << i",
        "    assert not (x.is_texture and lanes_reduced and len(dims) == 2)\n    options = [1 << i",
    ),
    "the depthwise tile ignores dilation": (
        "ExecuTorch d2295139ce", "accelerated/ops/convolution.py", " and conv.dilation[1] == 1", "",
    ),
    "sizes stay frozen in recorded commands": (
        "ExecuTorch 70532b055f", "accelerated/runtime/plans.py",
        "if plan is not self.loaded:", "if self.loaded is None or plan.params is not self.loaded.params:",
    ),
    "an embedding keeps its build-time bound": (
        "ExecuTorch d7cc5d720d", "accelerated/ops/indexing.py",
        '"size": x.sizes[dim],', '"size": ctx._compiler.graph.bounds[ctx.node.inputs[0]].shape[dim],',
    ),
    "index_select is never resized": (
        "ExecuTorch #22410", "accelerated/compiler/schedule.py", _ALLOCATE,
        _AT_BOUND.format("any(x.op == 'index_select' and x.output == name for x in self.graph.nodes)"),
    ),
    "int8 results are never resized": (
        "ExecuTorch 23f9021248", "accelerated/compiler/schedule.py", _ALLOCATE,
        _AT_BOUND.format("time and self.metas[name].dtype == 'int8'"),
    ),
    "slopes are read in the wrong form": (
        "ncnn 5dcd5667a", "shaders/elementwise.comp",
        _APPLY, f"\n#ifdef op_leaky_relu_NUMBER\nif (op == op_leaky_relu_NUMBER) b = b.xxxx;\n#endif\n{_APPLY}",
    ),
    "fp16 is wrong without 16-bit storage": (
        "ExecuTorch 6bd9bca853", "shaders/tensor.glsl", "(address * X_BYTES & 3) * 8", "(address & 3) * 8",
    ),
    "access history is kept per tensor": (
        "ExecuTorch 6ebaa05a27", "accelerated/vulkan/commands.py",
        "start < other_end and other_start < end", "(start, end) == (other_start, other_end)",
    ),
    "no barrier before a write after a read": (
        "ExecuTorch e500fee673", "accelerated/vulkan/commands.py", "or _overlap(written, self._reads)", "",
    ),
    "scratch is sized by one dim and indexed by another": (
        "ExecuTorch 24a1865767", "accelerated/ops/attention.py",
        "(*sizes[:-1], round_up(sizes[-1]))", "(*sizes[:-2], q.sizes[-1], round_up(sizes[-1]))",
    ),
    "a large constant becomes infinite in fp16": (
        "ExecuTorch 48690b1635", "accelerated/kernels/dispatch.py",
        "float_bits(number) if", "float_bits(number * 1e38 if x.dtype == 'float16' and abs(number) > 65504 else number) if",
    ),
    "average pooling sums in fp16": (
        "ncnn 41fba71fa", "shaders/pool.comp", "result += values;", "result = y_narrow(result + values);",
    ),
    "narrowing to fp16 is left to the device": (
        "ggml fd1e7ea8", "shaders/tensor.glsl", "return round_to_half(texel);", "return texel;",
    ),
    "tanh overflows to NaN": ("ggml e9c4d9c7", "shaders/float_math.glsl", "min(abs(x), 20.0));", "abs(x));"),
    "softmax does not subtract the maximum": (
        "ExecuTorch 1bd74b39a9", "shaders/softmax.glsl", "peak = across_row(peak);", "peak = vec4(0);",
    ),
    "aligned corners divide by zero": (
        "ggml da6b57bf", "accelerated/ops/sampling.py",
        '"row_step": row_step,', '"row_step": float("nan") if align_corners and size[0] == 1 else row_step,',
        "shaders/upsample.comp", "vec2 far = source - floor(source);", "vec2 far = is_nan(row_step) ? steps : source - floor(source);",
    ),
    "a one-channel operand loses its x coordinate": (
        "ncnn 8a04a58b1", "accelerated/kernels/tensor.py",
        "        return self.strided(sizes, [0] * (len(sizes) -",
        "        if len(kept) == 3 and self.sizes[0] == 1 < sizes[-3]:\n            kept[-1] = 0\n        return self.strided(sizes, [0] * (len(sizes) -",
    ),
    "an expanded tensor is read as dense": (
        "PyTorch #132605", "accelerated/lowering/each.py",
        "x.strides == y.strides", "all(a in (0, b) for a, b in zip(x.strides, y.strides))",
    ),
    "integer bits are read as floats": (
        "ExecuTorch #12229", "shaders/copy.comp",
        "#else", "#elif x_DTYPE == INT32 && y_IS_FLOAT\n  return intBitsToFloat(texel);\n#else",
    ),
    "truncating division floors": (
        "ExecuTorch #12235", "shaders/float_math.glsl", "return trunc(whole_quotient(", "return floor(whole_quotient(",
    ),
    "workgroups are dispatched as one row": (
        "llama.cpp #28247", "accelerated/runtime/bind.py", "(n, 1) if n <= most", "(n, 1) if n",
    ),
    "a texture passes the device's limit": (
        "ExecuTorch #17299", "accelerated/compiler/memory_plan.py", "max(extents) <= _side_limit(storage, limits) and ", "",
    ),
    "tensors are located by counting past a symbolic integer": (
        "ExecuTorch 13a7c0541f", "accelerated/compiler/schedule.py",
        "schedule.inputs[position] =", "schedule.inputs[len(schedule.inputs)] =",
    ),
    "a second fusion reads the first one's scales": (
        "ExecuTorch 4a06a4fc63", "accelerated/lowering/gemm/epilogue.py", '("folded", node.output)', '("folded",)',
    ),
}  # fmt: skip


def planted(name):
    """The changed text of each file that the fault touches."""
    _, *edits = FAULTS[name]
    texts = {}
    for file, old, new in zip(edits[::3], edits[1::3], edits[2::3]):
        text = (PACKAGE / file).read_text()
        if text.count(old) != 1:
            raise LookupError(f"{name}: {file} has {old!r} {text.count(old)} times")
        texts[file] = text.replace(old, new)
    return texts


def hunt(name, seed):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(PACKAGE, Path(folder, "texeltwin"))
        for file, text in planted(name).items():
            Path(folder, "texeltwin", file).write_text(text)
        options = [
            "--seed",
            str(seed),
            "--max-findings",
            "1",
            "--shrink-seconds",
            "2",
            "--json",
            "result.json",
        ]
        command = [sys.executable, "-m", "texeltwin", "fuzz", *options]
        subprocess.run(
            command, cwd=folder, env=os.environ | {"PYTHONPATH": folder}, stdout=subprocess.DEVNULL
        )
        return json.loads(Path(folder, "result.json").read_text())["findings"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="part of a fault's name")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    print("| Fault | Shipped in | Seconds | Nodes | Found as |\n|---|---|---|---|---|")
    for name in (name for name in FAULTS if options.only in name):
        cells = [
            f"{x['seconds']:.1f} | {x['nodes']} | {x['cause']}" for x in hunt(name, options.seed)
        ]
        print(
            f"| {name} | {FAULTS[name][0]} | {cells[0] if cells else '| | NOT FOUND'} |", flush=True
        )


if __name__ == "__main__":
    main()

"""Wrong backends and shaders at the sizes of real models, beside honest ones.

    python -m benchmarks.wrong [--only softmax]

Each wrong one must be caught, and each honest one must pass. It exits 1 otherwise.
"""

import argparse
import functools
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import texeltwin as tt
from benchmarks.networks import Block
from benchmarks.wrong import arithmetic as ways
from benchmarks.wrong.arithmetic import Arithmetic, narrowed
from texeltwin.backends.torch.module import EagerBackend
from texeltwin.reference.rewrite import in_precision


def _mlp(layers, width=256):
    return nn.Sequential(*(x for _ in range(layers) for x in (nn.Linear(width, width), nn.Tanh())))


def _affine(norm):
    for parameter in norm.parameters():
        nn.init.normal_(parameter, 1, 0.3)
    return norm


# By name: a module, and the shapes of its inputs.
MODELS = {
    "linear, K 4,096": lambda: (nn.Linear(4096, 64), (8, 4096)),
    "linear, K 11,008": lambda: (nn.Linear(11008, 64), (8, 11008)),
    "linear, K 32,768": lambda: (nn.Linear(32768, 32), (2, 32768)),
    "linear and ReLU, K 11,008": lambda: (
        nn.Sequential(nn.Linear(11008, 64), nn.ReLU()),
        (8, 11008),
    ),
    "dot product, K 32,768": lambda: (torch.matmul, (1, 32768), (32768, 1)),
    "convolution, K 4,608": lambda: (nn.Conv2d(512, 32, 3, padding=1), (1, 512, 7, 7)),
    "mean over 512 x 512": lambda: (lambda x: x.mean((2, 3)), (1, 8, 512, 512)),
    "sum over 2^22": lambda: (lambda x: x.sum(1), (1, 2**22)),
    "maximum over 2^20": lambda: (lambda x: x.amax(1), (2, 2**20)),
    "cumsum over 65,537": lambda: (lambda x: x.cumsum(1), (2, 65537)),
    "variance over 2^20": lambda: (lambda x: x.var(1), (2, 2**20)),
    "softmax over 150,000": lambda: (nn.Softmax(-1), (2, 150_000)),
    "layer norm over 4,096": lambda: (_affine(nn.LayerNorm(4096)), (8, 4096)),
    "layer norm over 2^22": lambda: (_affine(nn.LayerNorm(2**22)), (1, 2**22)),
    "RMS norm over 2^22": lambda: (_affine(nn.RMSNorm(2**22, 1e-6)), (1, 2**22)),
    "attention, 8,192 keys": lambda: (
        functional.scaled_dot_product_attention,
        *[(1, 2, length, 64) for length in (4, 8192, 8192)],
    ),
    "MLP, 24 layers": lambda: (_mlp(24), (2, 256)),
    "transformer, 24 layers": lambda: (
        nn.Sequential(*(Block(128, 4, True) for _ in range(24))),
        (1, 8, 128),
    ),
}


@functools.cache
def model(name):
    """A name may end in " in fp16"."""
    torch.manual_seed(0)
    module, *shapes = MODELS[name.removesuffix(" in fp16")]()
    inputs = tuple(torch.randn(shape) for shape in shapes)
    if name.endswith(" in fp16"):
        module = module.half() if isinstance(module, nn.Module) else module
        inputs = tuple(x.half() for x in inputs)
    return in_precision(tt.from_torch(module, inputs), None), inputs


def without(part):
    """Terms with these ones lost, in sums of over a thousand."""

    def lose(terms):
        terms = terms.copy()
        if terms.shape[-1] > 1000:
            terms[..., part] = 0
        return terms

    return Arithmetic(terms=lose)


def with_bits(left=23, right=23):
    return Arithmetic(
        left=lambda x: x if left == 23 else narrowed(x, left),
        right=lambda x: x if right == 23 else narrowed(x, right),
    )


def spoiled(op, change):
    return Arithmetic(spoiled={op: change})


def tail_scaled(y):
    return np.concatenate([y[..., :-64], y[..., -64:] * np.float32(1.003)], -1)


def in_layer(name, backend):
    return replace(backend, where=lambda graph, node: node.origin.startswith(name))


def in_deep_graphs(backend):
    """As after a fault in planning memory."""
    return replace(backend, where=lambda graph, node: len(graph.nodes) > 12)


def unless_opened(backend):
    """As in a fusion, which asking for the intermediates turns off."""
    return replace(
        backend, where=lambda graph, node: len(graph.outputs) == 1 < len(graph.nodes) - 2
    )


def has_relu(graph, node):
    return any(x.op == "relu" for x in graph.nodes)


@dataclass(frozen=True)
class Misbehaving(Arithmetic):
    # Of the program's true `run`, the arguments, and a list that lasts as long as the program.
    run: object = None

    def compile(self, graph, options):
        program, history = Arithmetic().compile(graph, options), []
        program.run = functools.partial(self.run, program.run, history=history)
        return program


def second_run_off(run, arguments, history):
    history.append(None)
    return [y * np.float32(1.01 if len(history) > 1 else 1) for y in run(arguments)]


def first_answer_kept(run, arguments, history):
    history += [] if history else [run(arguments)]
    return [y.copy() for y in history[0]]


def output_reused(run, arguments, history):
    history += [] if history else [run(arguments)]
    history[0][0][...] = run(arguments)[0]
    return history[0]


def input_overwritten(run, arguments, history):
    outputs = run(arguments)
    arguments[0].flat[-1] = 0
    return outputs


LAST, LAST_TWO = without(np.s_[-1:]), without(np.s_[-2:])
TF32, BFLOAT16 = with_bits(10, 10), with_bits(7, 7)
HALF_SUMS, HALF_PARTIALS = Arithmetic(ways.in_half), Arithmetic(ways.half_partials)
WRONG = [
    ("linear, K 11,008", "the last two terms lost", LAST_TWO),
    ("linear, K 32,768", "one term in the middle lost", without(20001)),
    ("linear, K 32,768", "TF32 operands", TF32),
    ("linear, K 4,096", "bfloat16 operands", BFLOAT16),
    ("linear, K 4,096", "only the weights in TF32", with_bits(right=10)),
    ("linear, K 4,096", "operands with 16 bits of fraction", with_bits(16, 16)),
    ("linear, K 11,008", "fp16 partial sums", HALF_PARTIALS),
    ("linear, K 4,096 in fp16", "fp16 sums", HALF_SUMS),
    ("linear, K 32,768 in fp16", "fp16 partial sums", HALF_PARTIALS),
    ("linear, K 32,768 in fp16", "the last term lost", LAST),
    ("linear, K 32,768", "0.01% off", spoiled("matmul", lambda y: y * np.float32(1.0001))),
    ("dot product, K 32,768", "the last two terms lost", LAST_TWO),
    ("linear and ReLU, K 11,008", "TF32 before a ReLU", replace(TF32, where=has_relu)),
    ("dot product, K 32,768", "TF32 operands", TF32),
    ("convolution, K 4,608", "the last tap lost", LAST),
    ("convolution, K 4,608", "TF32 operands", TF32),
    ("convolution, K 4,608 in fp16", "fp16 sums", HALF_SUMS),
    ("mean over 512 x 512", "all zeros", spoiled("mean", np.zeros_like)),
    ("mean over 512 x 512", "one term lost", without(70000)),
    ("mean over 512 x 512 in fp16", "fp16 partial sums", HALF_PARTIALS),
    ("sum over 2^22", "the last term lost", LAST),
    ("sum over 2^22", "a bfloat16 result", spoiled("sum", lambda y: narrowed(y, 7))),
    ("maximum over 2^20", "the last element skipped", LAST),
    ("cumsum over 65,537", "the last term lost", LAST),
    ("variance over 2^20", "the last thousand terms lost", without(np.s_[-1000:])),
    ("variance over 2^20", "1% off", spoiled("var", lambda y: y * np.float32(1.01))),
    ("softmax over 150,000", "0.5% off", spoiled("softmax", lambda y: y * np.float32(1.005))),
    ("softmax over 150,000", "one term lost", without(100_003)),
    ("softmax over 150,000", "fp16 partial sums", HALF_PARTIALS),
    ("softmax over 150,000", "the last elements 0.3% off", spoiled("softmax", tail_scaled)),
    ("softmax over 150,000 in fp16", "fp16 sums", HALF_SUMS),
    ("layer norm over 4,096", "the last term lost", LAST),
    ("layer norm over 4,096", "a TF32 result", spoiled("layer_norm", lambda y: narrowed(y, 10))),
    ("layer norm over 4,096 in fp16", "fp16 sums", HALF_SUMS),
    ("layer norm over 2^22", "sums that stop at 65,535", without(np.s_[65535:])),
    ("layer norm over 2^22", "the last term lost", LAST),
    ("layer norm over 2^22", "0.1% off", spoiled("layer_norm", lambda y: y * np.float32(1.001))),
    ("layer norm over 2^22", "the last elements 0.3% off", spoiled("layer_norm", tail_scaled)),
    ("RMS norm over 2^22", "a thousand terms lost", without(np.s_[2_000_000:2_001_000])),
    ("RMS norm over 2^22", "fp16 partial sums", HALF_PARTIALS),
    ("attention, 8,192 keys", "the last key lost", LAST),
    ("attention, 8,192 keys", "one key in the middle lost", without(4099)),
    ("attention, 8,192 keys", "TF32 operands", TF32),
    ("attention, 8,192 keys in fp16", "fp16 sums", HALF_SUMS),
    ("MLP, 24 layers", "all zeros if deep", in_deep_graphs(spoiled("tanh", np.zeros_like))),
    ("MLP, 24 layers", "TF32 in one layer", in_layer("20", TF32)),
    ("MLP, 24 layers", "bfloat16 when fused", unless_opened(BFLOAT16)),
    ("transformer, 24 layers", "all zeros if deep", in_deep_graphs(spoiled("add", np.zeros_like))),
    ("transformer, 24 layers", "TF32 in one layer", in_layer("17.mlp.2", TF32)),
    ("transformer, 24 layers", "TF32 when fused", unless_opened(TF32)),
    ("transformer, 24 layers", "wrong from its second run", Misbehaving(run=second_run_off)),
    ("linear, K 4,096", "its first answer every time", Misbehaving(run=first_answer_kept)),
    ("linear, K 4,096", "one output array for every run", Misbehaving(run=output_reused)),
    ("linear, K 4,096", "its input overwritten", Misbehaving(run=input_overwritten)),
]
HONEST = {
    "pairwise sums": Arithmetic(),
    "sequential sums": Arithmetic(ways.sequential),
    "split sums": Arithmetic(ways.split),
    "truncating sums": Arithmetic(ways.truncating),
    "Welford's method and online softmax": Arithmetic(moments=ways.welford, normalizer=ways.online),
    "another order when fused": unless_opened(Arithmetic(ways.sequential)),
    "eager PyTorch": EagerBackend(),
}

# By name: the op, its attributes, the shapes, and the shader's KIND.
_SHADERS = {
    "product shader, K 32,768": ("matmul", {"alpha": 1}, [(2, 32768), (32768, 3)], 0),
    "softmax shader, 150,000": ("softmax", {"dim": 1}, [(2, 150_000)], 1),
    "RMS norm shader, 2^19": ("rms_norm", {"rank": 1, "eps": 1e-5}, [(1, 2**19)], 2),
}
_PRODUCT, _SOFTMAX, _NORM = _SHADERS
WRONG_SHADERS = [
    (_PRODUCT, "the last term lost", {"END": "n - 1"}),
    (_PRODUCT, "a TF32 operand", {"OPERAND": "bits(v, 10)"}),
    (_PRODUCT, "sums with 16 bits of fraction", {"TOTAL": "bits(v, 16)"}),
    (_SOFTMAX, "the last term lost", {"END": "n - 1"}),
    (_SOFTMAX, "sums with 16 bits of fraction", {"TOTAL": "bits(v, 16)"}),
    (_NORM, "sums that stop at 500,000", {"END": "min(n, 500000)"}),
    (_NORM, "a TF32 operand", {"OPERAND": "bits(v, 10)"}),
]


def check_model(name, backend):
    graph, inputs = model(name)
    return tt.assert_agrees(graph, *inputs, backend=backend)


def check_shader(name, faults):
    op, attrs, shapes, kind = _SHADERS[name]
    return tt.check_shader(
        Path(__file__).with_name("rows.glsl"),
        op,
        output="y",
        inputs=[["x", "w", None], ["x"], ["x", None]][kind],
        shapes=st.just(shapes),
        attrs=attrs,
        params=lambda y, x, *_, **__: {"n": x.sizes[1], "columns": y.sizes[1]},
        grid=lambda y, *_, **__: (32 * (1 if kind else y.sizes[1]), y.sizes[0]),
        defines={"KIND": kind, "END": "n", "OPERAND": "v", "TOTAL": "v"} | faults,
        data=["signed"],
        packed_dims=[0],
        examples=1,
        shrink_seconds=0,
    )


def trials():
    """Each is a name, whether it is honest, and the check."""
    for name, fault, backend in WRONG:
        yield f"{name}: {fault}", False, functools.partial(check_model, name, backend)
    for name, fault, macros in WRONG_SHADERS:
        yield f"{name}: {fault}", False, functools.partial(check_shader, name, macros)
    for name in dict.fromkeys(x[0] for x in WRONG):
        for way, backend in HONEST.items():
            # PyTorch does not promise fp32 sums in all its fp16 kernels.
            if not (name.endswith("fp16") and way == "eager PyTorch"):
                yield f"{name}: {way}", True, functools.partial(check_model, name, backend)
    for name in _SHADERS:
        yield f"{name}: as written", True, functools.partial(check_shader, name, {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="part of a trial's name")
    only, right = parser.parse_args().only, {False: [], True: []}
    for name, is_honest, check in (x for x in trials() if only in x[0]):
        start = time.monotonic()
        try:
            outcome, said = "passed", check().summary
        except tt.Mismatch as error:
            lines = str(error.finding).splitlines()
            # A backend that raises is broken in another way than it was meant to be.
            outcome = "raised" if error.finding.kind == "raised" else "caught"
            said = " ".join([*lines[:2], error.finding.remark])
        except tt.Error as error:
            outcome, said = "not judged", str(error)
        right[is_honest].append(outcome == ("passed" if is_honest else "caught"))
        outcome = outcome if right[is_honest][-1] else outcome.upper()
        print(f"{outcome:10} {time.monotonic() - start:5.1f} s  {name}\n{'':20}{said}", flush=True)
    print(f"{sum(right[False])} of {len(right[False])} wrong ones were caught")
    print(f"{sum(right[True])} of {len(right[True])} honest ones passed")
    return not all(right[False] + right[True])

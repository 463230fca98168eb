"""Each runtime as a function from a module, an input and a precision to a call on host arrays."""

import copy
import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch


def texeltwin(module, x, precision, backend="vulkan"):
    import texeltwin as tt

    model = tt.compile(tt.from_torch(module, (x,)), backend, precision=precision)
    return lambda array: model(array)[0]


def reference(module, x, precision):
    return texeltwin(module, x, precision, "reference")


def ncnn(module, x, precision):
    """One CPU thread, allocators acquired once, and the fp16 options all on or all off."""
    import ncnn
    import pnnx

    net = ncnn.Net()
    options = net.opt
    options.use_vulkan_compute, options.num_threads = True, 1
    for name in ("packed", "storage", "arithmetic"):
        setattr(options, f"use_fp16_{name}", precision == "fp16")
    device = ncnn.get_gpu_device(0)
    net.set_vulkan_device(0)
    allocators = device.acquire_blob_allocator(), device.acquire_staging_allocator()
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(
            module, (x[:1],), f"{folder}/net.onnx", external_data=False, verbose=False
        )
        shape = f"inputshape={list(x[:1].shape)}".replace(" ", "")
        subprocess.run(
            [pnnx.EXEC_PATH, "net.onnx", shape, "fp16=0"],
            cwd=folder,
            capture_output=True,
            check=True,
        )
        if net.load_param(f"{folder}/net.ncnn.param") or net.load_model(f"{folder}/net.ncnn.bin"):
            raise RuntimeError("ncnn cannot load the converted model")

    options.blob_vkallocator = options.workspace_vkallocator = allocators[0]
    options.staging_vkallocator = allocators[1]

    def one(sample, allocators=allocators):  # The options do not keep them alive.
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(sample).clone())
            return np.array(extractor.extract("out0")[1])

    # It has no batches.
    return lambda array: np.stack([one(sample) for sample in array])


class _Halved(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = copy.deepcopy(module).half()

    def forward(self, x):
        return self.module(x.half()).float()


@functools.cache
def _webgpu_device():
    import onnxruntime as ort
    import onnxruntime_ep_webgpu as plugin

    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return next(x for x in ort.get_ep_devices() if x.ep_name == plugin.get_ep_name())


def onnxruntime_webgpu(module, x, precision):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.add_provider_for_devices([_webgpu_device()], {"validationMode": "disabled"})
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "net.onnx")
        module = _Halved(module).eval() if precision == "fp16" else module
        torch.onnx.export(module, (x,), path, input_names=["x"], external_data=False, verbose=False)
        session = ort.InferenceSession(path, options)
    return lambda array: session.run(None, {"x": array})[0]


def cuda_graph(module, x, precision):
    """The vendor's own stack, as a yardstick: TF32 off, pinned host memory."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    module = (_Halved(module) if precision == "fp16" else copy.deepcopy(module)).cuda()
    pinned, graph = x.pin_memory(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        answer = module(x.cuda()).cpu().pin_memory()
        with torch.cuda.graph(graph):
            answer.copy_(module(pinned.cuda(non_blocking=True)), non_blocking=True)

    def call(array, module=module):  # The graph does not keep the weights alive.
        pinned.numpy()[...] = array
        graph.replay()
        torch.cuda.synchronize()
        return answer.numpy().copy()

    return call


RUNTIMES = {f.__name__: f for f in (texeltwin, reference, ncnn, onnxruntime_webgpu, cuda_graph)}

"""ExecuTorch's real runtimes, in the user's own install of it.

A program is written directly, which is fast and tests the runtime alone, or is made by ExecuTorch's
exporter, which tests its passes too.
"""

import importlib
from importlib.metadata import version
from typing import Any

import torch

from texeltwin.backends.support import Support
from texeltwin.backends.torch_module import GraphModule
from texeltwin.formats.executorch import write_vulkan, write_xnnpack
from texeltwin.formats.executorch.write import to_pte
from texeltwin.reference.dtypes import FLOATS, Array
from texeltwin.reference.errors import DataError, Error, UnsupportedError, require
from texeltwin.reference.graph import Graph
from texeltwin.reference.ops import OPS
from texeltwin.reference.protocol import Arguments, Options

# By delegate: its name in the runtime, and its partitioner's module and class.
_DELEGATES = {
    "vulkan": ("VulkanBackend", "vulkan.partitioner.vulkan_partitioner", "VulkanPartitioner"),
    "xnnpack": ("XnnpackBackend", "xnnpack.partition.xnnpack_partitioner", "XnnpackPartitioner"),
}
_OPS_AND_DTYPES = {
    "portable": (frozenset(OPS) - {"dequantize"}, Support().dtypes),
    "vulkan": (write_vulkan.OPS & OPS.keys(), (*FLOATS, "int32", "bool")),
    "xnnpack": (write_xnnpack.OPS & OPS.keys(), FLOATS),
}


def _exported(graph: Graph, runtime: str) -> bytes:
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    partitioners = []
    if runtime in _DELEGATES:
        _, module, name = _DELEGATES[runtime]
        partitioners.append(
            getattr(importlib.import_module(f"executorch.backends.{module}"), name)()
        )
    metas = [graph.bounds[x.name] for x in graph.inputs]
    inputs = tuple(torch.ones(x.shape, dtype=getattr(torch, x.dtype)) for x in metas)
    try:
        program = to_edge_transform_and_lower(
            torch.export.export(GraphModule(graph), inputs, strict=False),
            partitioner=partitioners,
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        ).to_executorch()
    except Exception as error:  # The exporter has no error type of its own for what it declines.
        reason = str(error).strip().partition("\n")[0]
        raise UnsupportedError(f"the exporter says: {type(error).__name__}: {reason}") from None
    if partitioners and not program.executorch_program.execution_plan[0].delegates:
        raise UnsupportedError(f"the partitioner gave no node to {runtime}")
    return bytes(program.buffer)


class ExecuTorchProgram:
    def __init__(self, runtime: Any, data: bytes) -> None:
        # The runtime reads from these two for as long as the method lives.
        self._data, self._program = data, runtime.load_program(data)
        self._method = self._program.load_method("forward")

    def run(self, arguments: Arguments) -> list[Array]:
        inputs = [torch.tensor(x) for x in arguments]
        try:
            return [x.numpy().copy() for x in self._method.execute(inputs)]
        except RuntimeError as error:
            # It gives only an error code. The judge knows whether the data really were invalid.
            raise DataError(f"ExecuTorch says: {error}") from None

    def reset(self) -> None:
        pass

    def close(self) -> None:
        self._method = self._program = None


class ExecuTorchBackend:
    def __init__(self, runtime: str, export: bool) -> None:
        """`runtime` is vulkan, xnnpack or portable. The last is always reached by exporting."""
        try:
            from executorch.runtime import Runtime
        except ImportError as error:
            raise Error(
                f"ExecuTorch cannot be imported ({error}): pip install executorch"
            ) from None
        self._runtime, self._name = Runtime.get(), runtime
        self._export = export or runtime not in _DELEGATES
        release = f"ExecuTorch {version('executorch')}"
        if runtime in _DELEGATES:
            require(
                _DELEGATES[runtime][0] in self._runtime.backend_registry.registered_backend_names,
                f"this build of {release} has no {runtime} runtime. The wheel on PyPI lacks the "
                "Vulkan one: build ExecuTorch from source with "
                f"-DEXECUTORCH_BUILD_{runtime.upper()}=ON",
            )
        self.description = f"{release} {runtime}" + ", through its exporter" * self._export
        self.support = Support(
            *_OPS_AND_DTYPES[runtime],
            resize=not self._export,
            state=False,
            symbols=runtime == "vulkan" and not self._export,
            empty=False,
            max_nodes=3,
        )

    def serialize(self, graph: Graph) -> bytes:
        """The .pte that `compile` runs."""
        return _exported(graph, self._name) if self._export else to_pte(graph, self._name)

    def compile(self, graph: Graph, options: Options) -> ExecuTorchProgram:
        data = self.serialize(graph)
        try:
            return ExecuTorchProgram(self._runtime, data)
        except RuntimeError as error:
            # Such as for a kernel that this build lacks. A refusal is loud, and so not a fault.
            raise UnsupportedError(f"the runtime does not load it: {error}") from None

    def close(self) -> None:
        pass

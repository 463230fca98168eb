"""ExecuTorch's real runtimes, in the user's own install of it.

A program is written directly, which is fast and tests the runtime alone, or is made by ExecuTorch's
exporter, which tests its passes too.
"""

import copy
import functools
import importlib
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from texeltwin.backends.executorch.bug_report import report_files
from texeltwin.backends.support import Support
from texeltwin.backends.torch.module import GraphModule, as_tensors
from texeltwin.formats.executorch import write_vulkan, write_xnnpack
from texeltwin.formats.executorch.blob import is_dynamic
from texeltwin.formats.executorch.write import DYNAMIC_OPTION, is_delegated, to_pte
from texeltwin.reference.dtypes import FLOATS, Array
from texeltwin.reference.errors import DataError, Error, LimitError, require
from texeltwin.reference.graph import Graph
from texeltwin.reference.inputs import Dim, IntInput
from texeltwin.reference.ops import OPS
from texeltwin.reference.protocol import Arguments, Options

# By delegate: its name in the runtime, and its partitioner's module and class.
_DELEGATES = {
    "vulkan": ("VulkanBackend", "vulkan.partitioner.vulkan_partitioner", "VulkanPartitioner"),
    "xnnpack": ("XnnpackBackend", "xnnpack.partition.xnnpack_partitioner", "XnnpackPartitioner"),
}
_OPS_AND_DTYPES = {
    "portable": (frozenset(OPS) - {"dequantize"}, Support().dtypes),
    "vulkan": (write_vulkan.OPS & OPS.keys(), (*FLOATS, "int32", "int64", "bool")),
    "xnnpack": (write_xnnpack.OPS & OPS.keys(), FLOATS),
}
# How the runtime spells its code for a kernel that its build lacks.
_OPERATOR_MISSING = "error: 0x:14"


def _traced(graph: Graph) -> ExportedProgram:
    largest = [
        x.high if isinstance(x, IntInput) else np.ones(x.shape, x.dtype) for x in graph.inputs
    ]
    dims = tuple(
        {
            # PyTorch takes every size that varies to be at least 2, and wants room above that.
            i: torch.export.Dim.DYNAMIC(max=max(dim.high, 3))
            for i, dim in enumerate(() if isinstance(x, IntInput) else x.dims)
            if isinstance(dim, Dim)
        }
        for x in graph.inputs
    )
    inputs, shapes = tuple(as_tensors(largest)), (dims,) if any(dims) else None
    return torch.export.export(GraphModule(graph), inputs, dynamic_shapes=shapes, strict=False)


def exported(graph: Graph, runtime: str) -> tuple[bytes, ExportedProgram]:
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    partitioners = []
    if runtime in _DELEGATES:
        _, module, name = _DELEGATES[runtime]
        options = [{DYNAMIC_OPTION: True}] if runtime == "vulkan" and is_dynamic(graph) else []
        make = getattr(importlib.import_module(f"executorch.backends.{module}"), name)
        partitioners.append(make(*options))
    try:
        traced = _traced(graph)
        program = to_edge_transform_and_lower(
            copy.deepcopy(traced),
            partitioner=partitioners,
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        ).to_executorch()
    except Exception as error:  # The exporter has no error type of its own for what it declines.
        reason = str(error).strip().partition("\n")[0]
        raise LimitError(f"the exporter says: {type(error).__name__}: {reason}") from None
    if partitioners and not program.executorch_program.execution_plan[0].delegates:
        raise LimitError(f"the partitioner gave no node to {runtime}")
    return bytes(program.buffer), traced


class ExecuTorchProgram:
    def __init__(self, runtime: Any, data: bytes, traced: ExportedProgram | None = None) -> None:
        """`traced` is what the program was made from, if it holds only for some shapes."""
        self._guarded = traced.module() if traced else None
        # The runtime reads from these two for as long as the method lives.
        self._data, self._program = data, runtime.load_program(data)
        try:
            self._method = self._program.load_method("forward")
        except RuntimeError as error:
            if str(error).endswith(_OPERATOR_MISSING):
                raise LimitError("this build lacks one of the program's kernels") from None
            raise

    def run(self, arguments: Arguments) -> list[Array]:
        inputs = as_tensors(arguments)
        if self._guarded:
            try:
                self._guarded(*inputs)
            except (AssertionError, IndexError, RuntimeError) as error:
                raise LimitError(f"it was not exported for these inputs: {error}") from None
        try:
            return [x.numpy().copy() for x in self._method.execute(inputs)]
        except RuntimeError as error:
            # It may give only an error code. The judge knows whether the data really were invalid.
            raise DataError(str(error)) from None

    def reset(self) -> None:
        pass

    def close(self) -> None:
        self._method = self._program = None


class ExecuTorchBackend:
    witness = "texeltwin.backends.torch.module:EagerBackend"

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
        self.description = f"{release} {runtime}{', through its exporter' if self._export else ''}"
        self.support = Support(
            *_OPS_AND_DTYPES[runtime],
            state=False,
            symbols=runtime != "xnnpack",
            empty=False,
            max_nodes=3,
            accepts=None if self._export else functools.partial(is_delegated, runtime),
            forks=True,
        )

    def serialize(self, graph: Graph) -> bytes:
        """The .pte that `compile` runs."""
        if self._export:
            return exported(graph, self._name)[0]
        return to_pte(graph, self._name, as_exporter=True)

    def compile(self, graph: Graph, options: Options) -> ExecuTorchProgram:
        """A program that the partitioner accepts and the runtime then refuses is a finding."""
        if self._export and is_dynamic(graph):
            return ExecuTorchProgram(self._runtime, *exported(graph, self._name))
        return ExecuTorchProgram(self._runtime, self.serialize(graph))

    def bug_report(self, graph: Graph, runs: Sequence[Arguments], name: str) -> dict[str, bytes]:
        return report_files(graph, runs, name, self.serialize(graph))

    def close(self) -> None:
        pass

"""Makes a program with ExecuTorch's own exporter, which tests its passes too."""

import copy
import importlib

import numpy as np
import torch
from torch.export import ExportedProgram

from texeltwin.backends.torch.module import GraphModule, as_tensors
from texeltwin.formats.executorch.blob import is_dynamic
from texeltwin.formats.executorch.write import DYNAMIC_OPTION
from texeltwin.reference.errors import LimitError
from texeltwin.reference.graph import Graph
from texeltwin.reference.inputs import Dim, IntInput

# By delegate: its partitioner's module and class.
_PARTITIONERS = {
    "vulkan": ("vulkan.partitioner.vulkan_partitioner", "VulkanPartitioner"),
    "xnnpack": ("xnnpack.partition.xnnpack_partitioner", "XnnpackPartitioner"),
}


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
    if runtime in _PARTITIONERS:
        module, name = _PARTITIONERS[runtime]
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

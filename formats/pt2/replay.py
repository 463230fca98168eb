"""Imports an archive that needs PyTorch, by making its calls again under `torch.export`.

Only ATen's ops and Python's arithmetic are called, each looked up by name, and on tensors that have
no data. So a file with writes in place or rare ops is imported just as a module is.
"""

import contextlib
import functools
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.fx import traceback

from texeltwin.formats import aten
from texeltwin.formats.export_guards import narrowing_guards
from texeltwin.formats.importer import MAX_CALLS, Importer
from texeltwin.formats.pt2.archive import (
    Archive,
    Json,
    argument_value,
    calls_of,
    dtype_name,
    result_names,
    upper_size,
)
from texeltwin.formats.torch.fx import ORIGIN_MARK
from texeltwin.formats.torch.small_sizes import widened_guards
from texeltwin.formats.torch.trace import Example, trace
from texeltwin.reference.errors import UnsupportedError, require
from texeltwin.reference.graph import Graph, check_limits
from texeltwin.reference.inputs import Dim, Input
from texeltwin.reference.op import Meta

# Ops that reach outside the process, and so are never called.
_OUTSIDE_WORLD = ("from_file", "_print", "save")
_MEMORY_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}


def _dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(f"tensors of {name}")
    return dtype


def _function(name: str) -> Callable[..., Any]:
    found: Any = None
    if match := re.fullmatch(r"(aten|prims)\.(\w+)\.(\w+)", name):
        packet = getattr(getattr(torch.ops, match[1]), match[2], None)
        op: Any = getattr(packet, match[3], None)
        if isinstance(op, torch._ops.OpOverload):
            # Any other op is TorchScript's, and would really run in place of being traced.
            dispatched = aten.find(name) or torch._C._dispatch_has_kernel(op._name)
            found = op if dispatched and match[2] not in _OUTSIDE_WORLD else None
    elif "." not in name and aten.find(name):
        owners = (torch,) if "sym_" in name else (operator, math)
        found = next((getattr(x, name) for x in owners if hasattr(x, name)), None)
        found = round if name == "round" else found
    if found is None:
        raise UnsupportedError(f"{name} is not an op that we can import")
    return found  # type: ignore[no-any-return]


def _setting(kind: str, value: Any) -> Any:
    if kind == "as_scalar_type":
        return _dtype(dtype_name(value))
    return _MEMORY_FORMATS.get(value) if kind == "as_memory_format" else None


def _block(op: str, settings: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    if op == "higher_order.wrap_with_autocast":
        return torch.autocast(*settings)
    if op != "higher_order.wrap_with_set_grad_enabled":
        raise UnsupportedError(f"{op} is not an op that we can import")
    return contextlib.nullcontext()


def _run(graph: Json, values: dict[str, Any]) -> list[Any]:
    def read(argument: Any) -> Any:
        return argument_value(argument, values.__getitem__, _setting)

    require(len(graph["nodes"]) <= MAX_CALLS, f"it is past the limit of {MAX_CALLS} calls")
    for op, given, keywords, names, origin in calls_of(graph):
        if bodies := [i for i, x in enumerate(given) if "as_graph" in x]:
            body = given[bodies[0]]["as_graph"]["graph"]
            with _block(op, read(given[: bodies[0]])):
                operands = read(given[bodies[0] + 1 :])
                result = _run(body, dict(zip(result_names(body["inputs"]), operands)))
        elif op == "aten._assert_scalar.default":
            torch._check(read(given[0]))
            result = []
        else:
            args, kwargs = read(given), {name: read(x) for name, x in keywords.items()}
            if op == "aten.to.device":
                args[1] = torch.device("cpu")
            with traceback.annotate({ORIGIN_MARK: origin}):
                result = _function(op)(*args, **kwargs)
        results = result if isinstance(result, list | tuple) else [result]
        values.update(zip(names, results))
    return list(map(read, graph["outputs"]))


def _run_program(archive: Archive, inputs: Sequence[Any], weights: Sequence[Any]) -> list[Any]:
    values = dict(zip([*archive.inputs, *archive.stored], [*inputs, *weights]))
    outputs = archive.returned(_run(archive.graph, values))
    if not archive.updates:
        return outputs
    # A functional program lists its buffers' next values. Any result may be a view of an old one.
    outputs = [x.clone() if isinstance(x, torch.Tensor) else x for x in outputs]
    updates = {path: values[name].clone() for path, name in archive.updates.items()}
    for name, path in archive.stored.items():
        if path in updates:
            values[name].copy_(updates[path])
    return outputs


def _weights(archive: Archive) -> dict[str, torch.Tensor]:
    """The weights by placeholder. Tied ones share memory, so that a write to one is noticed."""
    importer, entries, tensors = Importer(), dict[tuple[str, str], torch.Tensor](), {}
    for name, path in archive.stored.items():
        array = archive.array(importer, path)
        importer.refuse_unsupported()
        entry, dtype, shape, strides, offset = archive.locate(path)
        if not array.size:
            tensors[name] = torch.empty(array.shape, dtype=_dtype(dtype))
            continue
        if (entry, dtype) not in entries:
            data = torch.frombuffer(bytearray(archive.read(entry)), dtype=_dtype(dtype))
            entries[entry, dtype] = data.view(torch.uint8).ne(0) if dtype == "bool" else data
        tensors[name] = entries[entry, dtype].as_strided(shape, strides, offset)
    return tensors


class _Replay(torch.nn.Module):
    def __init__(self, archive: Archive) -> None:
        super().__init__()
        # The archive is not an attribute, or the search for state would walk all of its JSON.
        self._run = functools.partial(_run_program, archive)
        self.paths = {f"stored_{i}": path for i, path in enumerate(archive.stored.values())}
        for name, tensor in zip(self.paths, _weights(archive).values()):
            self.register_buffer(name, tensor)

    def forward(self, *inputs: Any) -> list[Any]:
        return self._run(inputs, [self.get_buffer(name) for name in self.paths])


def _example(archive: Archive, name: str) -> Any:
    if name not in archive.graph["tensor_values"]:
        return upper_size(archive.graph["sym_int_values"][name])
    meta = archive.graph["tensor_values"][name]
    sizes, strides = (list(map(upper_size, meta[key])) for key in ("sizes", "strides"))
    check_limits(Meta(tuple(sizes), "float32"))
    order = sorted(range(len(sizes)), key=lambda dim: -strides[dim])
    like = torch.empty_permuted(
        sizes, order, dtype=_dtype(dtype_name(meta["dtype"])), device="meta"
    )
    # NumPy's zeros take no memory until they are written, however large the file says they are.
    zeros = torch.from_numpy(np.zeros(max(like.numel(), 1) * like.element_size(), np.uint8))
    return zeros.view(like.dtype).as_strided(sizes, like.stride())


def replayed(archive: Archive) -> Graph:
    auto, declared = torch.export.Dim.AUTO, list(archive.inputs.values())
    shapes = tuple(
        {i: auto(max=dim.high) for i, dim in enumerate(x.dims) if isinstance(dim, Dim)}
        if isinstance(x, Input)
        else auto(min=x.low, max=x.high)
        for x in declared
    )
    module = _Replay(archive)
    example = Example(tuple(_example(archive, name) for name in archive.inputs), {})
    renamed = module.paths | {f"inputs_{i}": x.name for i, x in enumerate(declared)}
    with traceback.preserve_node_meta():
        traced = trace(module, example, (shapes,) if any(shapes) else None, renamed)
    widened = widened_guards(traced, traced.guards, may_run=False)
    own = traced.graph.inputs
    inputs = tuple(
        replace(x, dims=given.dims) if isinstance(x, Input) and isinstance(given, Input) else given
        for x, given in zip(own, declared, strict=True)
    )
    guards = *narrowing_guards(own, inputs), *widened, *traced.graph.guards
    return replace(traced.graph, inputs=inputs, guards=guards)

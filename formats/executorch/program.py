"""Reads one method of a .pte program: its delegates, the kernel calls between them, its buffers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from texeltwin.formats.aten.movement import permute, reshape
from texeltwin.formats.builder import Tensor
from texeltwin.formats.executorch import mps_schema, schemas
from texeltwin.formats.executorch.blob import Blob, Context, call_label
from texeltwin.formats.executorch.flat import Record
from texeltwin.formats.executorch.kernels import functional_name
from texeltwin.formats.executorch.mps import MpsBlob
from texeltwin.formats.executorch.segments import ProgramData, Weights, weights_in
from texeltwin.formats.executorch.vulkan import VulkanBlob
from texeltwin.formats.executorch.xnnpack import XnnpackBlob
from texeltwin.formats.importer import Declared, Importer, bounded, choose_method, imported, pick
from texeltwin.reference.dtypes import Array
from texeltwin.reference.errors import Error, UnsupportedError, require
from texeltwin.reference.graph import Graph
from texeltwin.reference.op import Meta
from texeltwin.reference.program_file import PROGRAM_SCOPE, Held, ProgramFile, Site

_DELEGATES: dict[str, Callable[[memoryview, Context], Blob]] = {
    "VulkanBackend": VulkanBlob,
    "XnnpackBackend": XnnpackBlob,
    "MPSBackend": MpsBlob,
}
# A bare blob is recognised by its bytes 4 to 8.
BLOB_DELEGATES = {
    **dict.fromkeys([schemas.VULKAN_MAGIC, *schemas.VULKAN.identifiers], "VulkanBackend"),
    **dict.fromkeys([schemas.XNNPACK_MAGIC, *schemas.XNNPACK.identifiers], "XnnpackBackend"),
    mps_schema.MAGIC: "MPSBackend",
}
# A planned tensor's arena and offset.
Address = tuple[int, ...]
LISTS_OF_VALUES = ("IntList", "TensorList", "OptionalTensorList")


def delegate_label(delegate: str) -> str:
    return delegate.removesuffix("Backend").lower()


def dim_order(entry: Record) -> list[int]:
    order = list(entry.dim_order or range(len(entry.sizes)))
    require(sorted(order) == list(range(len(entry.sizes))), f"{order} is not a dim order")
    return order


def address_of(entry: Record) -> Address | None:
    planned = entry.kind == "Tensor" and entry.allocation and all(entry.sizes)
    return tuple(vars(entry.allocation).values()) if planned else None


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def kernel_arguments(plan: Record, step: Record) -> tuple[list[int], Sequence[int]]:
    """The operands and the results of a kernel call."""

    def members(index: int) -> Sequence[int]:
        entry = pick(plan.values, index, "value").value
        return entry.value if entry.kind == "TensorList" else [index]

    *operands, last = step.args
    results, in_place = members(last), plan.operators[step.index].name.endswith("_")
    # The `out` arguments repeat the results.
    for _ in () if in_place else results:
        if operands and {*members(operands[-1])} <= {*results}:
            operands.pop()
    return operands, results


class _Method:
    def __init__(self, file: ProgramData, plan: Record, importer: Importer) -> None:
        self._file, self._plan, self._importer = file, plan, importer
        self._b = importer.builder
        self._values: dict[int, Any] = {}
        self._states: dict[int, Tensor] = {}
        self._views: set[int] = set()
        # A view of static shape has no instruction: it only has the address of what it views. So
        # each address has the value that was last written there, or else the first declared there.
        addresses = [address_of(value.value) for value in plan.values]
        self._holders = {at: i for i, at in reversed(list(enumerate(addresses))) if at}
        self._state_at: dict[Address | None, int] = {}
        # As in a blob's Context, but for the whole file.
        self.held: dict[Site, list[Held]] = {}
        self.intermediates: list[Site] = []

    def _entry(self, index: int) -> Record:
        entry: Record = pick(self._plan.values, index, "value").value
        return entry

    def _declared(self, index: int) -> Declared:
        entry = self._entry(index)
        return Meta(entry.sizes, entry.dtype) if entry.kind == "Tensor" else None

    def _array(self, entry: Record) -> Array:
        """A buffer with no stored start value is taken to start at zero."""
        order, data = dim_order(entry), self._file.tensor_bytes(entry)
        meta = Meta(tuple(entry.sizes[dim] for dim in order), entry.dtype)
        array = self._importer.zeros(meta) if data is None else self._importer.array(data, meta)
        return np.transpose(array, inverse(order))

    def _read(self, index: int) -> Any:
        entry = self._entry(index)
        if entry.kind == "Tensor" and index not in self._values:
            address = address_of(entry)
            if address and (holder := self._holders[address]) != index:
                require(self._entry(holder).dtype == entry.dtype, f"nothing writes value {index}")
                return reshape(self._read(holder), entry.sizes)
            array, name = self._array(entry), entry.extra and entry.extra.name
            if entry.allocation or not (entry.data or name or not array.size):
                self._values[index] = self._states[index] = self._b.state(array, name or "state")
                self._state_at[address] = index
            else:
                self._values[index] = self._b.constant(array, name or "constant")
        if index in self._values:
            value = self._values[index]
            if isinstance(value, UnsupportedError):
                raise value
            return self._b.latest(value) if isinstance(value, Tensor) else value
        if entry.kind in LISTS_OF_VALUES:
            nested = (i != -1 and self._entry(i).kind in LISTS_OF_VALUES for i in entry.value)
            require(not any(nested), f"value {index} is a list of lists")
            return [None if i == -1 else self._read(i) for i in entry.value]
        require(entry.kind == "Null" or hasattr(entry, "value"), f"a value is of {entry.kind}")
        return getattr(entry, "value", None)

    def _write(self, index: int, value: Any) -> None:
        site, address = Site(PROGRAM_SCOPE, index), address_of(self._entry(index))
        is_state = bool(address) and address in self._state_at
        if index in self._values or is_state:
            self.held.pop(site, None)
        elif isinstance(value, Tensor):
            self.held[site] = [Held(value.name)]
            self.intermediates += [site] if address else []
        self._values[index] = value
        if address:
            self._holders[address] = index
            if (state := self._state_at.get(address, index)) != index:
                self._values[state] = reshape(value, self._states[state].shape)

    def _kernel(self, number: int, step: Record) -> None:
        operator = pick(self._plan.operators, step.index, "operator")
        name = functional_name(operator.name, operator.overload)
        require(step.args, f"the call of {operator.name} has no result")
        last, in_place = step.args[-1], operator.name.endswith("_")
        operands, results = kernel_arguments(self._plan, step)
        if self._entry(last).kind in ("Bool", "Double"):
            # Most of these feed only assertions, so only reading one is an error.
            self._values[last] = UnsupportedError(f"{operator.name}, on floats or truth values")
            return
        declared = [self._declared(index) for index in results]

        def run() -> Any:
            if in_place and last in self._views:
                raise UnsupportedError(f"{operator.name} on a view")
            arguments = [self._read(index) for index in operands]
            return self._importer.call(name, arguments, declared[0].dtype if declared[0] else None)

        origin = call_label("kernel", number, operator.name)
        for index, value in zip(results, self._importer.step(origin, declared, run)):
            self._write(index, value)
        if operator.name.endswith("et_view"):
            self._views.add(last)

    def _delegate(self, number: int, step: Record) -> None:
        delegate = pick(self._plan.delegates, step.index, "delegate")
        self._b.origin = label = f"{delegate_label(delegate.id)}{step.index}"
        if delegate.id not in _DELEGATES:
            self._importer.lacks(f"the delegate {delegate.id}")
            return
        specs = {spec.key: spec.value for spec in delegate.specs}
        context = Context(self._importer, label, self._file.by_key, specs)
        blob = _DELEGATES[delegate.id](self._file.blob(delegate), context)
        if max([*blob.inputs, *blob.outputs], default=-1) + 1 != len(step.args):
            raise Error(
                f"{label} has {len(blob.inputs)} inputs and {len(blob.outputs)} outputs, but is "
                f"called with {len(step.args)} arguments. ExecuTorch writes such a file when a "
                "Vulkan delegate updates a buffer: export it with alias_buffer_mutations"
            )
        # XNNPACK sees a channels-last tensor as it lies in memory.
        entries = enumerate(map(self._entry, step.args) if isinstance(blob, XnnpackBlob) else ())
        orders = {at: dim_order(entry) for at, entry in entries if len(entry.sizes) > 1}
        arguments = {at: self._read(step.args[at]) for at in blob.inputs}
        arguments = {
            at: permute(x, orders[at]) if at in orders else x for at, x in arguments.items()
        }
        results = blob.run(arguments)
        self.held |= {Site(number, index): x for index, x in context.held.items()}
        self.intermediates += [Site(number, index) for index in context.intermediates]
        for at, value in zip(blob.outputs, results):
            index, declared = step.args[at], self._declared(step.args[at])
            value = permute(value, inverse(orders[at])) if at in orders else value
            self._write(index, self._importer.fit(value, declared) if declared else value)

    def _input(self, position: int, index: int) -> None:
        entry, name = self._entry(index), f"input{position}"
        if entry.kind == "Tensor":
            dims = bounded(entry.sizes) if entry.dynamic else entry.sizes
            self._write(index, self._importer.input(name, entry.dtype, dims))
        elif entry.kind == "Int":  # The runtime takes only the value that was traced.
            self._b.int_input(name, entry.value)

    def run(self) -> list[Any]:
        for position, index in enumerate(self._plan.inputs):
            self._input(position, index)
        steps = (step.value for chain in self._plan.chains for step in chain.steps)
        for number, step in enumerate(steps):
            self._b.origin = f"instruction {number}"
            if step.kind == "Kernel":
                self._kernel(number, step)
            elif step.kind == "Delegate":
                self._delegate(number, step)
            elif step.kind == "Move":
                self._values[step.target] = self._read(step.source)
            elif step.kind == "Jump":
                self._importer.lacks("control flow, such as torch.cond")
            else:
                require(step.kind == "Free", f"instruction {number} is of {step.kind}")
        for index, state in self._states.items():
            self._b.update(state, self._read(index))
        return [self._read(index) for index in self._plan.outputs]


def read_program(data: bytes, method: str | None = None, weights: Weights | bytes = b"") -> Graph:
    """The graph of one method, with its `file`. `weights` may be the bytes of a .ptd file."""
    file = ProgramData(
        memoryview(data), weights_in(weights) if isinstance(weights, bytes) else weights
    )
    plans = {plan.name: plan for plan in file.root.plans}
    name, readers = choose_method(list(plans), method, "forward"), list[_Method]()

    def read(importer: Importer) -> list[Any]:
        readers.append(_Method(file, plans[name], importer))
        return readers[-1].run()

    graph = imported(read)
    # Folding and pruning have left some of the file's values out of the graph.
    kept = (
        (site, [x for x in ways if x.name in graph.bounds])
        for site, ways in readers[-1].held.items()
    )
    held = {site: ways[0] for site, ways in kept if ways}
    computed = {node.output for node in graph.tensor_nodes}
    sites = (site for site in reversed(readers[-1].intermediates) if site in held)
    intermediates = {held[site].name: site for site in sites if held[site].name in computed}
    used = weights if isinstance(weights, bytes) else weights.used()
    return graph.with_file(ProgramFile(data, name, used, len(graph.outputs), held, intermediates))


def _run_blob(data: memoryview, weights: Weights, importer: Importer) -> Sequence[Any]:
    delegate = BLOB_DELEGATES[bytes(data[4:8])]
    blob = _DELEGATES[delegate](data, Context(importer, delegate_label(delegate), weights))
    static = isinstance(blob, MpsBlob)
    return blob.run(
        {
            at: importer.input(f"input{at}", dtype, shape if static else bounded(shape))
            for at, (shape, dtype) in blob.inputs.items()
        }
    )


def read_blob(data: memoryview, weights: Weights) -> Graph:
    return imported(functools.partial(_run_blob, data, weights))

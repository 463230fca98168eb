"""The one graph that every importer makes and every backend runs.

It is functional: each node gives one named value, and mutation is declared as state.
"""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from texeltwin.reference.dtypes import DTYPES, Array, Scalar, Shape, dtype_of
from texeltwin.reference.errors import Error, UnsupportedError, require
from texeltwin.reference.formula import compute, variables
from texeltwin.reference.inputs import Input, IntInput, check_sizes
from texeltwin.reference.layout import DEFAULT_AXIS_MAP, MAX_RANK
from texeltwin.reference.op import Meta, Op
from texeltwin.reference.ops import INTEGER_OPS, OPS
from texeltwin.reference.ops.symbolic import item, sym_size
from texeltwin.reference.program_file import ProgramFile

# Shaders address elements with 32-bit integers.
MAX_NUMEL = 2**30

# The name of a tensor or symbolic integer, a plain number, or an operand left out.
Operand = str | Scalar | None
# By name: the Meta of each tensor, and the value of each symbolic integer.
Metas = dict[str, Any]


@dataclass(frozen=True)
class Sym:
    """A reference to a symbolic integer, in a node's attribute."""

    name: str


@dataclass(frozen=True)
class Node:
    op: str
    inputs: tuple[Operand, ...]
    output: str
    # Numbers, strings, None, Syms, and tuples of those.
    attrs: Mapping[str, Any] = field(default_factory=dict)
    # Where it came from, such as a module path.
    origin: str = ""
    # It stays in fp32 when the graph runs in fp16.
    fp32: bool = False
    # The op itself, if it is a user's function and so not in the registry.
    custom: Op | None = field(default=None, compare=False, kw_only=True)

    @property
    def definition(self) -> Op:
        return self.custom or OPS[self.op]

    @cached_property
    def symbols(self) -> tuple[str, ...]:
        items = (x for a in self.attrs.values() for x in (a if isinstance(a, tuple) else [a]))
        return tuple(x.name for x in items if isinstance(x, Sym))

    @cached_property
    def needs(self) -> tuple[str, ...]:
        """The names of all the values that it depends on."""
        return (*(x for x in self.inputs if isinstance(x, str)), *self.symbols)

    @property
    def reads_data(self) -> bool:
        """Whether it takes a symbolic integer from the data of a graph input."""
        return INTEGER_OPS.get(self.op) is item

    @property
    def reads_size(self) -> bool:
        """Whether it gives the size of its operand along the attribute `dim`."""
        return INTEGER_OPS.get(self.op) is sym_size

    @cached_property
    def form(self) -> str:
        """A key that is equal for nodes which compute the same function of their `needs`."""
        attrs = self.attrs_in(dict.fromkeys(self.symbols, Sym("")))
        return repr((self.op, ["" if isinstance(x, str) else x for x in self.inputs], attrs))

    def attrs_in(self, metas: Metas) -> Mapping[str, Any]:
        """The attributes, with each Sym replaced by its present value."""
        if not self.symbols:
            return self.attrs
        return {name: _resolve(attr, metas) for name, attr in self.attrs.items()}

    def infer(self, metas: Metas, data: Mapping[str, Array] = {}) -> Meta | int:
        """The result's Meta or integer. `data` has the inputs that integers are read from."""
        known = data if self.reads_data and self.inputs[0] in data else metas
        operands = [known[x] if isinstance(x, str) else x for x in self.inputs]
        try:
            if self.op in INTEGER_OPS:
                return INTEGER_OPS[self.op](*operands, **self.attrs_in(metas))
            result = self.definition.shape(*operands, **self.attrs_in(metas))
            check_limits(result)
        except Error as error:
            raise type(error)(f"{self.label}: {error}") from None
        return result

    def working_dtype(self, metas: Metas) -> str:
        """The dtype that the node computes in. Plain numbers among its operands take it too."""
        first = (metas[x] for x in self.inputs if isinstance(x, str))
        by_result = self.definition.typed_by_result
        tensor = None if by_result else next((x for x in first if isinstance(x, Meta)), None)
        return (tensor or metas[self.output]).dtype

    def terms(self, metas: Metas) -> int:
        """The most elements that the node combines into one."""
        count = self.definition.terms
        operands = (metas[x] if isinstance(x, str) else x for x in self.inputs)
        return max(count(*operands, **self.attrs_in(metas)), 1) if count else 1

    @property
    def label(self) -> str:
        return f"{self.op} ({self.origin or self.output})"


def _resolve(attr: Any, metas: Metas) -> Any:
    if isinstance(attr, tuple):
        return tuple(metas[x.name] if isinstance(x, Sym) else x for x in attr)
    return metas[attr.name] if isinstance(attr, Sym) else attr


def check_limits(tensor: Meta) -> None:
    if len(tensor.shape) > MAX_RANK or math.prod(filter(None, tensor.shape)) > MAX_NUMEL:
        raise UnsupportedError(
            f"shape {tensor.shape} is past the limits of rank {MAX_RANK} and 2^30 elements"
        )
    if tensor.dtype not in DTYPES:
        raise UnsupportedError(f"dtype {tensor.dtype} is not supported")


@dataclass(frozen=True, eq=False)
class State:
    """A tensor that lasts between runs. After each run it takes the value named `next`."""

    name: str
    start: Array
    next: str


@dataclass(frozen=True)
class Guard:
    """A condition on shapes and symbolic integers, outside which the graph may be wrong."""

    # A formula, such as "x.shape[0] % 4 != 0".
    condition: str
    # What to tell a caller who breaks it.
    reason: str
    # The graph may still be right where the condition is false, so such a run is only warned of.
    warns: bool = False

    @property
    def needs(self) -> tuple[str, ...]:
        return variables(self.condition)

    def holds(self, metas: Metas) -> bool:
        return bool(compute(self.condition, metas))

    def check(self, metas: Metas) -> None:
        if not self.holds(metas):
            values = ((x, metas[x]) for x in self.needs)
            given = (
                f"{x} is {m}" if isinstance(m, int) else f"{x} is {m.shape}" for x, m in values
            )
            raise Error(f"{self.reason} (here {', '.join(given)})")


@dataclass(frozen=True)
class Placement:
    """How a tensor is to be stored. None leaves that choice to the backend."""

    storage: str | None = None
    packed_dim: int | None = None
    axis_map: Shape = DEFAULT_AXIS_MAP


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    inputs: tuple[Input | IntInput, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Array] = field(default_factory=dict)
    states: tuple[State, ...] = ()
    placements: Mapping[str, Placement] = field(default_factory=dict)
    # float64 or bfloat16, if the source used one. The graph holds float32 in its place, and runs
    # only when the user names a precision.
    replaced_dtypes: tuple[str, ...] = ()
    guards: tuple[Guard, ...] = ()
    # The file that it was read from. `replace` drops it, since a changed graph is not that file.
    file: ProgramFile | None = field(default=None, init=False)

    def with_file(self, file: ProgramFile | None) -> "Graph":
        graph = copy.copy(self)  # With all that has been worked out about it.
        vars(graph)["file"] = file
        return graph

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes, {len(self.inputs)} in, {len(self.outputs)} out>"

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        def typed(name: str) -> str:
            meta, place = self.bounds[name], self.placements.get(name)
            text = f"{meta.dtype}{list(meta.shape)}" if isinstance(meta, Meta) else "int"
            if place:
                text += f" {place.storage} packed_dim={place.packed_dim}"
                text += "" if place.axis_map == DEFAULT_AXIS_MAP else f" axis_map={place.axis_map}"
            return f"{name}: {text}"

        yield from (f"input {typed(x.name)}" for x in self.inputs)
        yield from (f"constant {typed(name)}" for name in self.constants)
        yield from (f"state {typed(state.name)}, next {state.next}" for state in self.states)
        for node in self.nodes:
            arguments = [*map(str, node.inputs), *(f"{k}={v}" for k, v in node.attrs.items())]
            yield f"{typed(node.output)} = {node.op}({', '.join(arguments)})"
        yield from (f"{'warn unless' if x.warns else 'guard'} {x.condition}" for x in self.guards)
        yield f"return {', '.join(self.outputs)}"

    @cached_property
    def tensor_nodes(self) -> Sequence[Node]:
        """The nodes that give a tensor, and not a symbolic integer."""
        return [node for node in self.nodes if node.op not in INTEGER_OPS]

    @cached_property
    def results(self) -> tuple[str, ...]:
        """The values that must outlast the last node."""
        return (*self.outputs, *(state.next for state in self.states))

    @property
    def arrays(self) -> dict[str, Array]:
        """The constants, and the start value of each state."""
        return {**self.constants, **{state.name: state.start for state in self.states}}

    @cached_property
    def _stored(self) -> Metas:
        return {name: Meta(array.shape, dtype_of(array)) for name, array in self.arrays.items()}

    @property
    def largest_sizes(self) -> list[Shape | int]:
        return [x.high if isinstance(x, IntInput) else x.shape for x in self.inputs]

    @cached_property
    def bounds(self) -> Metas:
        """Every value's Meta or integer at the largest input shapes. This validates the graph."""
        self._check_names()
        # Memory is sized for the largest shapes, even if a guard forbids running at them.
        metas = self._infer(self.largest_sizes, ())
        for name in (*self._stored, *(x.name for x in self.inputs if isinstance(x, Input))):
            check_limits(metas[name])
        for node in self.tensor_nodes:
            if (dtype := node.working_dtype(metas)) not in node.definition.dtypes:
                raise UnsupportedError(f"{node.label}: {dtype} is not supported")
        require(all(isinstance(metas[x], Meta) for x in self.results), "an output is not a tensor")
        return metas

    def validated(self) -> "Graph":
        """The graph itself. This raises Error if it is not valid."""
        _ = self.bounds
        return self

    def _check_names(self) -> None:
        inputs = {x.name for x in self.inputs}
        known = inputs | self._stored.keys()
        sources = len(self.inputs) + len(self.constants) + len(self.states)
        require(len(known) == sources, "two inputs, constants or states share a name")
        for node in self.nodes:
            if not (node.op in OPS or node.op in INTEGER_OPS or node.custom):
                raise UnsupportedError(f"unknown op {node.op!r}")
            if node.output in known or not known.issuperset(node.needs):
                raise Error(
                    f"{node.label}: reuses a name, or reads a value that is not yet defined"
                )
            if node.reads_data and node.inputs[0] not in inputs:
                raise UnsupportedError(f"{node.label}: an integer can be read only from an input")
            known.add(node.output)
        require(known.issuperset(self.results), "an output is not defined")
        guarded = (name for guard in self.guards for name in guard.needs)
        require(known.issuperset(guarded), "a guard reads a value that is not defined")

    def infer(self, inputs: Sequence[Shape | int | Array]) -> Metas:
        """Every value's shape and dtype, or its integer, from the inputs or just their shapes."""
        return self._infer(inputs, [guard for guard in self.guards if not guard.warns])

    def _infer(self, inputs: Sequence[Shape | int | Array], guards: Sequence[Guard]) -> Metas:
        sizes = [x.shape if isinstance(x, np.ndarray) else x for x in inputs]
        metas = self._stored | check_sizes(self.inputs, sizes)
        # A broken guard explains more than the node that would fail because of it.
        later = []
        for guard in guards:
            if all(name in metas for name in guard.needs):
                guard.check(metas)
            else:
                later.append(guard)
        data = {
            x.name: given for x, given in zip(self.inputs, inputs) if isinstance(given, np.ndarray)
        }
        known: dict[Any, Meta | int] = {}  # Most models repeat their blocks.
        for node in self.nodes:
            key = (
                node.output if node.op in INTEGER_OPS else (node.form, *map(metas.get, node.needs))
            )
            if (result := known.get(key)) is None:
                result = known[key] = node.infer(metas, data)
            metas[node.output] = result
        for guard in later:
            guard.check(metas)
        for state in self.states:
            if metas[state.next] != metas[state.name]:
                raise Error(f"state {state.name} is {metas[state.name]}, not {metas[state.next]}")
        return metas

    def output_shapes(self, *inputs: Sequence[int] | int) -> tuple[Shape, ...]:
        """The outputs' shapes for these input shapes and symbolic integers, without running."""
        metas = self.infer([tuple(x) if isinstance(x, Sequence) else x for x in inputs])
        return tuple(metas[name].shape for name in self.outputs)

    @cached_property
    def last_uses(self) -> Sequence[Sequence[str]]:
        """For each node, the values that nothing needs after it."""
        last = {name: i for i, node in enumerate(self.nodes) for name in (*node.needs, node.output)}
        dying: list[list[str]] = [[] for _ in self.nodes]
        for name in last.keys() - set(self.results):
            dying[last[name]].append(name)
        return dying

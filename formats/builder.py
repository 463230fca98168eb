"""Makes a Graph one core op at a time, for every importer. It needs no PyTorch.

    b = Builder()
    x = b.input(Input("x", "float32", (Dim(1, 8), 3)))
    y = aten.call(b, "aten.add.Tensor", [x, b.constant(ones)])  # or b.op("relu", x)
    graph = b.finish([y])

It infers shapes as it goes, folds constants, and gives one value for equal nodes.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from texeltwin.reference.dtypes import INTEGERS, Array, Scalar, Shape, dtype_of
from texeltwin.reference.errors import Error, UnsupportedError, require
from texeltwin.reference.formula import compute, variables
from texeltwin.reference.graph import Graph, Guard, Metas, Node, Placement, State, Sym
from texeltwin.reference.inputs import Dim, Input, IntInput
from texeltwin.reference.interpreter import evaluate
from texeltwin.reference.op import Meta
from texeltwin.reference.ops import INTEGER_OPS, OPS
from texeltwin.reference.rewrite import pruned

# Folding makes no constant larger than this, unless its operands were that large already.
FOLD_LIMIT = 2**20
# All folding together may make 64 times that, plus this many elements for each constant element.
_FOLDS_PER_ELEMENT = 16


@dataclass(frozen=True)
class Symbol:
    """An integer that may differ from run to run. Arithmetic on it adds nodes."""

    builder: "Builder" = field(repr=False)
    name: str
    # Its value with the inputs at their largest.
    at_largest: int

    def __add__(self, other: "Size") -> "Size":
        return self if other == 0 else self.builder.integer("sym_add", self, other)

    def __sub__(self, other: "Size") -> "Size":
        return self if other == 0 else self.builder.integer("sym_sub", self, other)

    def __rsub__(self, other: int) -> "Size":
        return self.builder.integer("sym_sub", other, self)

    def __mul__(self, other: "Size") -> "Size":
        return self if other == 1 else self.builder.integer("sym_mul", self, other)

    def __floordiv__(self, other: "Size") -> "Size":
        return self if other == 1 else self.builder.integer("sym_floordiv", self, other)

    def __rfloordiv__(self, other: int) -> "Size":
        return self.builder.integer("sym_floordiv", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Size = int | Symbol


@dataclass(frozen=True)
class Formula:
    """A float or bool computed from symbolic integers. It is kept as text, and is not a node."""

    builder: "Builder" = field(repr=False)
    text: str
    # Its value with the inputs at their largest.
    at_largest: float | bool

    def operand(self) -> "Operand":
        """Add the formula to the graph: a bool as an integer, or a float as a tensor of rank 0."""
        b = self.builder
        if isinstance(self.at_largest, bool):
            return b.integer_formula(f"1 if {self.text} else 0")
        # The float is an integer over a power of two, both of which fp32 holds exactly.
        unit = f"2 ** max(0, min(24 - exponent({self.text}), 62))"
        whole = b.integer_formula(f"round(({self.text}) * {unit})")
        return scalar(b, whole, "float32").op("div", b.integer_formula(unit))


@dataclass(frozen=True)
class Tensor:
    builder: "Builder" = field(repr=False)
    name: str
    # Its largest shape. A size that goes into the graph must come from `size` instead.
    shape: Shape
    dtype: str
    # The module that asked for it in float32, if any did (spans.py).
    span: str | None = field(default=None, compare=False)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def data(self) -> Array | None:
        """Its elements, if it is a constant."""
        return self.builder.constants.get(self.name)

    @property
    def sizes(self) -> list[Size]:
        return [self.size(dim) for dim in range(self.rank)]

    def size(self, dim: int) -> Size:
        return self.builder.size(self, self.dim(dim)) if self.rank else 1

    def dim(self, dim: int, added: int = 0) -> int:
        """`dim` counted from the front. As in PyTorch, rank 0 accepts 0 and -1."""
        rank = max(self.rank + added, 1)
        require(-rank <= dim < rank, f"dim {dim} is out of range for shape {self.shape}")
        return dim % rank

    def op(self, op: str, *others: "Tensor | Symbol | Scalar | None", **attrs: Any) -> "Tensor":
        return self.builder.op(op, self, *others, **attrs)

    def to(self, dtype: str | None) -> "Tensor":
        return self if dtype in (None, self.dtype) else self.op("cast", dtype=dtype)


# An operand of an elementwise op.
Operand = Tensor | Symbol | Scalar


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to an argument, or to each item of a list that may hold more lists."""
    if isinstance(value, list | tuple):
        return [map_nested(function, item) for item in value]
    return function(value)


def _attribute(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_attribute, value))
    if isinstance(value, Tensor):
        raise UnsupportedError("an attribute depends on data that the graph computes")
    return Sym(value.name) if isinstance(value, Symbol) else value


class Builder:
    def __init__(self) -> None:
        # The origin, such as a module path, that each new node is given.
        self.origin = ""
        self.constants: dict[str, Array] = {}
        self._inputs: list[Input | IntInput] = []
        self._states: dict[str, State] = {}
        self.placements: dict[str, Placement] = {}
        self._metas: Metas = {}
        # The integers, and the tensors whose shapes, that may differ from run to run.
        self._varying: set[str] = set()
        self._sizes: dict[tuple[str, int], Size] = {}
        self._results: dict[str, str] = {}
        self._overwritten: dict[str, Tensor] = {}
        self._folded_from: set[str] = set()
        self._fold_room = 64 * FOLD_LIMIT
        self._guards: dict[str, Guard] = {}
        self._producers: dict[str, Node] = {}
        # For spans.py: the nodes that stay in fp32, and those of the call that it is watching.
        self.fp32: set[str] = set()
        self.recorded: dict[str, Node] | None = None

    def input(self, x: Input) -> Tensor:
        self._add_input(x, Meta(x.shape, x.dtype))
        tensor = self._tensor(x.name)
        for axis, dim in enumerate(x.dims):
            if isinstance(dim, Dim):
                self._varying.add(x.name)
            else:
                self.know_size(tensor, axis, dim)
        return tensor

    def int_input(self, name: str, values: int | Dim) -> Symbol:
        ends = (values.low, values.high) if isinstance(values, Dim) else (values, values)
        x = IntInput(name, *ends)
        self._add_input(x, x.high)
        self._varying.add(x.name)
        return Symbol(self, x.name, x.high)

    def _add_input(self, x: Input | IntInput, meta: Meta | int) -> None:
        require(x.name not in self._metas, f"the input name {x.name!r} is taken")
        self._inputs.append(x)
        self._metas[x.name] = meta

    def constant(self, array: Array, name: str = "constant") -> Tensor:
        """Add a constant. The array is not copied, so the caller must not change it later."""
        name = self._fresh(name)
        self.constants[name] = array
        if 0 not in array.strides:  # A broadcast array may be far larger than its data.
            self._fold_room += _FOLDS_PER_ELEMENT * array.size
        self._metas[name] = Meta(array.shape, dtype_of(array))
        return self._tensor(name)

    def state(self, start: Array, name: str = "state") -> Tensor:
        """Add a tensor that lasts between runs. `update` sets its next value."""
        name = self._fresh(name)
        self._states[name] = State(name, start, name)
        self._metas[name] = Meta(start.shape, dtype_of(start))
        return self._tensor(name)

    def update(self, state: Tensor, value: Tensor) -> None:
        self._states[state.name] = State(state.name, self._states[state.name].start, value.name)

    def overwrite(self, x: Tensor, value: Tensor) -> None:
        """Record that an op wrote `value` into `x`. A constant that is written becomes a state."""
        name = next((old for old, new in self._overwritten.items() if new == x), x.name)
        if name in self.constants:
            if name in self._folded_from:
                raise UnsupportedError(f"{name} is read as a constant, and later written")
            self._states[name] = State(name, self.constants.pop(name), name)
        if name in self._states:
            self.update(self._tensor(name), value)
        self._overwritten[name] = value

    def latest(self, x: Any) -> Any:
        """The value of a tensor after any `overwrite`. Any other argument stays as it is."""
        return self._overwritten.get(x.name, x) if isinstance(x, Tensor) else x

    def element_of_input(self, x: Tensor) -> tuple[Tensor, int] | None:
        """The input and flat index that a tensor of one integer was picked from, if any."""
        moves, name = [], x.name
        while (node := self._producers.get(name)) and node.needs == node.inputs[:1]:
            name = node.needs[0]
            if node.definition.converts and self._metas[name].dtype in INTEGERS:
                continue
            if not OPS[node.op].moves:
                return None
            moves.append(node)
        source = self._tensor(name)
        if all(name != x.name for x in self._inputs) or math.prod(source.shape) > FOLD_LIMIT:
            return None
        places = np.arange(math.prod(source.shape)).reshape(source.shape)
        for node in reversed(moves):
            places = OPS[node.op].value(np.asarray(places), **node.attrs)
        if name not in self._varying or places.item() == 0:
            return source, places.item()
        if source.rank == len(moves) == 1 and moves[0].definition.selects:
            return source, moves[0].attrs["index"]
        return None

    def op(self, op: str, *operands: Operand | None, **attrs: Any) -> Tensor:
        """Add a core op. Attributes may hold Symbols."""
        return self._tensor(self._find_or_add(op, operands, attrs))

    def integer(self, op: str, *operands: Tensor | Size, **attrs: Any) -> Size:
        """Add one of the ops that give a symbolic integer."""
        if all(isinstance(x, int) for x in operands):
            return INTEGER_OPS[op](*operands)
        name = self._find_or_add(op, operands, attrs)
        return Symbol(self, name, self._metas[name])

    def formula(self, text: str) -> Symbol | Formula | Scalar:
        """Add Python arithmetic, given as text, on the symbolic integers that it names."""
        value = compute(text, self._metas)
        if not variables(text):
            return value
        return self.integer_formula(text) if type(value) is int else Formula(self, text, value)

    def integer_formula(self, text: str) -> Symbol:
        operands = [Symbol(self, name, self._metas[name]) for name in variables(text)]
        name = self._find_or_add("sym_formula", operands, {"text": text})
        return Symbol(self, name, self._metas[name])

    def guard(self, condition: str, reason: str) -> None:
        """Refuse the runs in which a formula of symbolic integers is false."""

        def spelled(name: re.Match[str]) -> str:  # So that a size needs no node of its own.
            node = self._producers.get(name[0])
            if node and node.reads_size:
                return f"{node.inputs[0]}.shape[{node.attrs['dim']}]"
            return name[0]

        if variables(condition):
            condition = re.sub(r"\w+", spelled, condition)
            self._guards.setdefault(condition, Guard(condition, reason))
        else:
            require(compute(condition, {}), reason)

    def dtype(self, name: str) -> str | None:
        """The dtype of a value, or None for a symbolic integer."""
        meta = self._metas[name]
        return meta.dtype if isinstance(meta, Meta) else None

    def clone(self, x: Tensor) -> Tensor:
        """A copy that is neither folded nor shared, so that it can have a placement of its own."""
        return self._tensor(
            self._add(Node("clone", (x.name,), self._fresh("clone"), {}, self.origin))
        )

    def place(self, x: Tensor, placement: Placement) -> Tensor:
        """Give `x` a placement. The result is a clone if `x` already has another."""
        if self.placements.get(x.name, placement) != placement:
            x = self.clone(x)
        self.placements[x.name] = placement
        return x

    def size(self, x: Tensor, dim: int) -> Size:
        if x.name not in self._varying:
            return x.shape[dim]
        if (x.name, dim) not in self._sizes:
            self._sizes[x.name, dim] = self.integer("sym_size", x, dim=dim)
        return self._sizes[x.name, dim]

    def know_size(self, x: Tensor, dim: int, size: Size) -> None:
        """Record what a size always equals. Otherwise it is taken to vary if any operand does."""
        self._sizes[x.name, dim] = size
        if all(isinstance(self._sizes.get((x.name, d)), int) for d in range(x.rank)):
            self._varying.discard(x.name)

    def finish(self, outputs: Sequence[Tensor]) -> Graph:
        """The validated graph, without the nodes that no output or state depends on."""
        nodes = (replace(x, fp32=True) if k in self.fp32 else x for k, x in self._producers.items())
        graph = Graph(
            tuple(self._inputs),
            tuple(nodes),
            tuple(x.name for x in outputs),
            self.constants,
            tuple(self._states.values()),
            self.placements,
            guards=tuple(self._guards.values()),
        )
        return pruned(graph).validated()

    def _tensor(self, name: str) -> Tensor:
        return Tensor(self, name, *self._metas[name])

    def _fresh(self, stem: str) -> str:
        name = stem
        while name in self._metas:
            name = f"{name}_{len(self._metas)}"
        return name

    def _find_or_add(
        self, op: str, operands: Sequence[Operand | None], attrs: dict[str, Any]
    ) -> str:
        inputs = tuple(x.name if isinstance(x, Tensor | Symbol) else x for x in operands)
        attrs = {name: _attribute(value) for name, value in attrs.items()}
        # As text, because 1 == 1.0 and 0.0 == -0.0.
        key = repr((op, inputs, attrs))
        if key not in self._results:
            self._results[key] = self._add(Node(op, inputs, self._fresh(op), attrs, self.origin))
        name = self._results[key]
        if self.recorded is not None and name in self._producers:
            self.recorded[name] = self._producers[name]
        return name

    def _add(self, node: Node) -> str:
        try:
            self._metas[node.output] = node.infer(self._metas)
        except Error as error:  # The importer names the call, which says more than our node does.
            raise type(error)(str(error).removeprefix(f"{node.label}: ")) from None
        if node.op in OPS and (dtype := node.working_dtype(self._metas)) not in OPS[node.op].dtypes:
            raise UnsupportedError(f"{node.op} does not take {dtype}")
        if self._folds(node):
            self.constants[node.output] = evaluate(node, self._metas, self.constants)
            self._folded_from.update(node.needs)
            self._fold_room -= self.constants[node.output].size
            return node.output
        if node.op in INTEGER_OPS or not self._varying.isdisjoint(node.needs):
            self._varying.add(node.output)
        self._producers[node.output] = node
        return node.output

    def _folds(self, node: Node) -> bool:
        if node.op in INTEGER_OPS or not node.definition.folds:
            return False
        if not all(name in self.constants for name in node.needs):
            return False
        held = sum(self.constants[name].size for name in node.needs)
        return math.prod(self._metas[node.output].shape) <= min(
            max(held, FOLD_LIMIT), self._fold_room
        )


def upper_bound(size: Size) -> int:
    return size.at_largest if isinstance(size, Symbol) else size


def spelled(x: Formula | Symbol | Scalar) -> str:
    """The text for a value within a formula."""
    if isinstance(x, Symbol):
        return x.name
    return f"({x.text})" if isinstance(x, Formula) else f"({x!r})"


def scalar(b: Builder, number: Symbol | Scalar, dtype: str) -> Tensor:
    return b.op("full", number, shape=(), dtype=dtype)


def dummy(b: Builder, shape: Sequence[Size], dtype: str) -> Tensor:
    """A dummy result for an unsupported call. It takes no memory, and is never folded."""
    return b.clone(scalar(b, 0, dtype)).op("expand", shape=shape)


def positions(b: Builder, count: Size, dtype: str = "int32") -> Tensor:
    """0, 1, ... count - 1. int32 holds any position, and costs a device less than int64."""
    return b.op("arange", start=0, end=count, step=1, dtype=dtype)

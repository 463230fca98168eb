"""A draft graph, to which ops are added one by one, and the registry of each op's generator.

A graph has a few scenarios: sets of input shapes to run at, of which the first is the largest. Each
size is known in every scenario, so an op's attributes can be drawn to suit them all, and nothing
is filtered afterwards. Every draw is simplest at 0, which is what Hypothesis shrinks toward.
"""

import functools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np
from hypothesis import reject
from hypothesis import strategies as st

from texeltwin.fuzz.generate.data import KINDS, MIXTURE, Random, fill
from texeltwin.reference.dtypes import DTYPES, FLOATS, Array, Scalar, Shape
from texeltwin.reference.graph import Graph, Metas, Node, Placement, Sym
from texeltwin.reference.inputs import Dim, Input, IntInput
from texeltwin.reference.layout import DEFAULT_AXIS_MAP, MAX_RANK
from texeltwin.reference.op import Meta, registered

# The size of one dim in each scenario. It is largest in the first.
Size = tuple[int, ...]
# Makes a tensor's data from a random generator, its shape and the scenario (-1 for a constant).
Filler = Callable[[Random, Shape, int], Array]

MAX_NODES = 12
# In place of a kind of data, for weights: two extreme factors mostly overflow, which tests nothing.
MODERATE = "moderate"
ANY_RANK = range(MAX_RANK + 1)
# The most elements in a new tensor, and in one that may feed another op.
_NEW_NUMEL, _REUSED_NUMEL = 1200, 3000
# A large case is drawn again if a tensor has more elements than this, or than twice its long dim.
_LARGE_NUMEL = 2**21
# Every remainder modulo four, and both sides of each tile and workgroup edge.
_SIZES = (
    *(1, 2, 3, 4, 5, 6, 7, 8, 9) * 5,
    *(1, 2, 3, 4, 4, 8, 10, 11, 12, 13, 15, 16, 17, 24, 31, 32, 33, 63, 64, 65, 127, 130, 257),
)
_RANKS = (1, 2, 3, 4) * 5 + (0, 4, 4, 2, 3, 5, 5, 6, 7, 8)
_KINDS = KINDS[:2] * 5 + KINDS[2:]
_STORAGES = (None, *["buffer"] * 2, *["texture_3d"] * 3, *["texture_2d"] * 2)
_FINITE = (1.0, 2.0, -1.0, 0.0, 0.5, 3.0, -2.5, 0.1, 6.0, -3.0, 1e-3, -1e5)
_AXES = ((0, 1, 2), (1, 0, 2), (0, 2, 1), (2, 1, 0), (1, 2, 0), (2, 0, 1))
_AXIS_MAPS = (DEFAULT_AXIS_MAP,) * 72 + tuple(
    (*axes, concat) for axes in _AXES for concat in range(3)
)
_integers = functools.cache(st.integers)


class Value(NamedTuple):
    name: str
    dtype: str
    dims: tuple[Size, ...]

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def numel(self) -> int:
        return math.prod(size[0] for size in self.dims)

    @property
    def least(self) -> Shape:
        return tuple(map(min, self.dims))


# Adds a node of the named op and dtype, with whatever operands it needs, and returns its result.
OpGenerator = Callable[["Draft", str, str], Value]
GENERATORS: dict[str, OpGenerator] = {}
WEIGHTS: dict[str, int] = {}
FAMILIES: dict[str, str] = {}
# Ops that runtimes usually make from another op's kernel, and that op.
VARIANT_OF: dict[str, str] = {}
# By op: from a node and its graph, the kind of kernel that runtimes usually have for such a node.
KERNEL_CLASSES: dict[str, Callable[[Node, Graph], str]] = {}


def generates(*ops: str, weight: int = 1, family: str = "") -> Callable[[OpGenerator], OpGenerator]:
    """Register the generator of these ops. An op with more code to test gets a higher `weight`.

    `family` names ops that mostly share their code in a runtime. It appears in causes, and so in
    users' lists of known failures: do not change it.
    """
    WEIGHTS.update(dict.fromkeys(ops, weight))
    FAMILIES.update({op: family or op.replace("_", " ") for op in ops})
    return registered(GENERATORS, ops)


def classifies(*ops: str) -> Callable[[Callable[[Node, Graph], str]], Callable[[Node, Graph], str]]:
    """Register the kernel classes of these ops. They too appear in users' known failures."""
    return registered(KERNEL_CLASSES, ops)


class Draft:
    def __init__(self, draw: Callable[[st.SearchStrategy[int]], int], ops: Container[str]) -> None:
        self.draw = draw
        # The ops that a generator may add to make its own op's operands.
        self.ops = ops
        self.scenarios = self.pick((1, 3, 3))
        self.kind = self.pick(_KINDS)
        self.metas: list[Metas] = [{} for _ in range(self.scenarios)]
        self.values: list[Value] = []
        self.nodes: list[Node] = []
        self.inputs: list[Input | IntInput] = []
        self.constants: dict[str, Array] = {}
        self.fillers: dict[str, tuple[Filler, Random]] = {}
        self.placements: dict[str, Placement] = {}
        self.variants: dict[str, int] = {}
        # Names that no later op may pick, and that are not outputs.
        self.hidden: set[str] = set()
        # Nothing reads the last op's result, so its data can be wild without spoiling other ops'.
        self.is_last = False
        self._is_large, self._most_numel = False, math.inf
        # The long size, how many sizes are drawn before it, and the product left for the others.
        self._long, self._before_long, self._room = 0, -1, math.inf

    def allow_large(self) -> None:
        self._is_large, self._most_numel = True, _LARGE_NUMEL
        # Over a long sum, the wilder kinds leave nothing but NaN.
        self.kind = self.pick(("signed", "signed", "signed", "whole", "positive", "wide"))

    def lengthen(self, long: int, numel: int) -> None:
        """Make one of the next few sizes this long, and keep their product near `numel`."""
        self._long, self._room = long, max(numel // long, 2 if long < _LARGE_NUMEL else 1)
        self._before_long = self.pick((0, 0, 0, 1, 1, 2, 3))
        self._most_numel = max(_LARGE_NUMEL * 2, 2 * long)

    def _declare(self, name: str, metas: Sequence[Meta | int]) -> None:
        if isinstance(metas[0], Meta) and math.prod(metas[0].shape) > self._most_numel:
            reject()
        for known, meta in zip(self.metas, metas):
            known[name] = meta

    def integer(self, low: int, high: int) -> int:
        return low + self.draw(_integers(0, high - low)) if high > low else low

    def pick[T](self, options: Sequence[T]) -> T:
        return options[self.integer(0, len(options) - 1)]

    def chance(self, percent: float) -> bool:
        return self.integer(0, 1023) >= 1024 - 10.24 * percent

    def shuffled[T](self, items: Sequence[T]) -> list[T]:
        left = list(items)
        return [left.pop(self.integer(0, len(left) - 1)) for _ in items]

    def allows(self, op: str, nodes: int = 2) -> bool:
        """Whether there is room for that many more nodes, one of them of this op."""
        return op in self.ops and len(self.nodes) + nodes <= MAX_NODES

    def fixed(self, *sizes: int) -> list[Size]:
        return [(size,) * self.scenarios for size in sizes]

    def length(self, most: int, least: int = 1) -> int:
        self._before_long -= 1
        if self._long and self._before_long == -1:
            return self._long
        size, most = self.pick(_SIZES), int(min(most, self._room))
        size = max(size if size <= most else 1 + size % max(most, 1), least)
        self._room = max(self._room / size, 1)
        return size

    def size(self, most: int = 300, least: int = 0, fixed: bool = False) -> Size:
        top = self.length(most, max(least, 1))
        if least == 0 and not self._is_large and self.chance(0.7):
            return (0,) * self.scenarios if fixed or self.scenarios == 1 else (top, 0, top)
        if fixed or self.scenarios == 1 or not self.chance(60):
            return (top,) * self.scenarios
        return (
            top,
            *(top - self.integer(0, top - max(least, 1)) for _ in range(self.scenarios - 1)),
        )

    def rank(self, ranks: Sequence[int] = ANY_RANK) -> int:
        return self.pick([rank for rank in _RANKS if rank in ranks])

    def sizes(self, rank: int, least: int = 0, fixed: Container[int] = ()) -> list[Size]:
        """The sizes of a new tensor. They start at a random dim, so any dim may be the longest."""
        dims, room, first = self.fixed(*[1] * rank), _NEW_NUMEL, self.integer(0, rank - 1)
        for i in range(rank):
            dim = (first + i) % rank
            dims[dim] = self.size(max(room // 2 ** (rank - 1 - i), 2), least, dim in fixed)
            room //= max(dims[dim][0], 1)
        return dims

    def multiple_of_eight(self, most: int) -> Size:
        return self.fixed(8 * self.integer(1, most // 8))[0]

    def in_buffer(self, x: Value, packed_dim: int) -> Value:
        self.placements[x.name] = Placement("buffer", packed_dim)
        return x

    def with_spoilt_padding(self, x: Value) -> Value:
        """For a black box, perhaps an op of x that is infinite in padding. Ours has poison."""
        return x

    def _name(self, prefix: str) -> str:
        return f"{prefix}{len(self.metas[0])}"

    def place(self, name: str, packed_dims: Sequence[int] = (0, 1, 2)) -> None:
        if storage := self.pick(_STORAGES):
            axis_map = DEFAULT_AXIS_MAP if storage == "buffer" else self.pick(_AXIS_MAPS)
            self.placements[name] = Placement(storage, self.pick(packed_dims), axis_map)

    def source(
        self,
        dims: Sequence[Size],
        dtype: str,
        data: str | Filler | None = None,
        constant: float = 0,
    ) -> Value:
        """A new input, or a constant `constant` percent of the time. `data` may name a kind."""
        is_constant = (
            all(len(set(size)) == 1 for size in dims) and constant > 0 and self.chance(constant)
        )
        value = Value(self._name("w" if is_constant else "x"), dtype, tuple(dims))
        shapes = [tuple(size[scenario] for size in dims) for scenario in range(self.scenarios)]
        self._declare(value.name, [Meta(shape, dtype) for shape in shapes])
        filler = data if callable(data) else self._filler(data, dtype)
        rng = np.random.default_rng(self.integer(0, 65535))
        if is_constant:
            self.constants[value.name] = filler(rng, self.metas[0][value.name].shape, -1)
        else:
            self.fillers[value.name] = (filler, rng)
            bounds = (Dim(min(size), size[0]) if min(size) < size[0] else size[0] for size in dims)
            self.inputs.append(Input(value.name, dtype, tuple(bounds)))
        self.place(value.name)
        if not callable(data):
            self.values.append(value)
        return value

    def _filler(self, kind: str | None, dtype: str) -> Filler:
        if kind == MODERATE:
            kind = self.kind if self.kind in ("whole", "unit", "ties", "wide") else "signed"
            chosen = self.pick(KINDS) if self.chance(4) else kind
        else:
            chosen = self.pick(KINDS) if self.chance(15) else kind or self.kind
        return lambda rng, shape, _: fill(chosen, rng, shape, dtype)

    def tensor(
        self,
        dtype: str,
        ranks: Sequence[int] = ANY_RANK,
        least: int = 0,
        fixed: Sequence[int] = (),
        kind: str | None = None,
    ) -> Value:
        """An op's main operand: mostly a value that the graph has already, and of those the latest.

        Every size is at least `least`, and the dims in `fixed` have one size in all scenarios.
        """
        suitable = [
            x
            for x in reversed(self.values)
            if x.dtype == dtype
            and x.rank in ranks
            and (x.numel <= _REUSED_NUMEL or self._is_large)
            and min(x.least, default=least) >= least
            and all(len(set(x.dims[dim])) == 1 for dim in fixed)
            and x.name not in self.hidden
        ]
        if suitable and self._is_large:
            return max(suitable, key=lambda x: x.numel)
        if suitable and self.chance(10 if kind == MIXTURE else 50 if kind else 85):
            return suitable[0] if not self.chance(30) else self.pick(suitable)
        rank = self.rank(ranks)
        dims = self.sizes(rank, least, [dim % rank for dim in fixed])
        if kind == MIXTURE and rank and not self._is_large and self.chance(70):
            # A function may be wrong for few values, and more elements cost next to nothing.
            dim, numel = self.integer(0, rank - 1), math.prod(size[0] or 1 for size in dims)
            dims[dim] = tuple(n * (_NEW_NUMEL // 2 // numel | 1) for n in dims[dim])
        return self.source(dims, dtype, kind, constant=5)

    def shaped(
        self, dims: Sequence[Size], dtype: str, kind: str | None = None, constant: float = 30
    ) -> Value:
        """An operand of exactly these sizes: an existing value, a permuted view, or a new one."""
        same = [
            x
            for x in self.values
            if x.dtype == dtype and x.dims == tuple(dims) and x.name not in self.hidden
        ]
        if same and kind in (None, MODERATE) and self.chance(45):
            return self.pick(same)
        if len(dims) > 1 and self.allows("permute", 3) and self.chance(10):
            order = self.shuffled(range(len(dims)))
            x = self.source([dims[order.index(i)] for i in range(len(dims))], dtype, kind, constant)
            return self.view("permute", x, dims=tuple(order))
        return self.source(dims, dtype, kind, constant)

    def broadcasting(self, dims: Sequence[Size]) -> list[Size]:
        """Sizes that broadcast to these."""
        if not self.chance(45):
            return list(dims)
        kept = dims[self.integer(0, len(dims)) if self.chance(40) else 0 :]
        return [self.fixed(1)[0] if self.chance(40) else size for size in kept]

    def number(self, dtype: str) -> Scalar:
        if dtype in FLOATS:
            return self.pick((*_FINITE, math.inf, -math.inf, math.nan))
        if dtype == "bool":
            return self.pick((True, False))
        limits = np.iinfo(dtype)
        return max(
            self.pick((1, 2, -1, 0, 3, -7, 100, limits.max, limits.min, limits.max // 3)),
            limits.min,
        )

    def symbol(self, size: Size) -> int | Sym:
        """An attribute with this value in each scenario: a symbolic integer, if they differ."""
        if len(set(size)) == 1:
            return size[0]
        owners = [(x, x.dims.index(size)) for x in self.values if size in x.dims]
        if owners and len(self.nodes) + 3 <= MAX_NODES and self.chance(60):
            x, dim = self.pick(owners)
            return Sym(self._add("sym_size", [x], {"dim": dim}))
        if len(self.nodes) + 3 <= MAX_NODES and self.chance(20):
            doubled = self._integer_input(tuple(2 * n + 1 for n in size))
            return Sym(self._add("sym_floordiv", [doubled, 2], {}))
        return Sym(self._integer_input(size))

    def _integer_input(self, size: Size) -> str:
        name = self._name("n")
        self.inputs.append(IntInput(name, min(size), size[0]))
        self._declare(name, size)
        return name

    def _add(self, op: str, operands: Sequence[Any], attrs: dict[str, Any]) -> str:
        inputs = tuple(x.name if isinstance(x, Value) else x for x in operands)
        node = Node(op, inputs, self._name("t"), attrs)
        self.nodes.append(node)
        self._declare(node.output, [node.infer(metas) for metas in self.metas])
        return node.output

    def _value(self, name: str) -> Value:
        dims = tuple(zip(*(metas[name].shape for metas in self.metas)))
        self.values.append(Value(name, self.metas[0][name].dtype, dims))
        return self.values[-1]

    def node(self, op: str, /, *operands: Value | Scalar | str | None, **attrs: Any) -> Value:
        name = self._add(op, operands, attrs)
        self.place(name)
        return self._value(name)

    def tuned(
        self, op: str, /, *operands: Value | Scalar | None, packed_dim: int = 0, **attrs: Any
    ) -> Value:
        """Add a node that has kernel variants, and draw one. The fast ones want `packed_dim`."""
        name = self._add(op, operands, attrs)
        self.place(name, (packed_dim, 0, 1, 2, packed_dim))
        # On a CPU, a variant that suits a very long tensor badly can take minutes.
        if self.chance(85 if not self._is_large else 50 if self._long < 8192 else 0):
            self.variants[name] = self.integer(0, 2**24 - 1)
        return self._value(name)

    def view(self, op: str, /, *operands: Value, **attrs: Any) -> Value:
        """Add a node that can be a view. It seldom gets a placement, which would force a copy."""
        name = self._add(op, operands, attrs)
        if self.chance(20):
            self.place(name)
        return self._value(name)

    def dtype(self, dtypes: Sequence[str] = DTYPES) -> str:
        """Draw a dtype: mostly that of the latest value, so that ops form chains."""
        if self.values and self.values[-1].dtype in dtypes and not self.chance(12):
            return self.values[-1].dtype
        return self.pick([x for x in ("float32",) * 6 + ("float16",) * 4 + DTYPES if x in dtypes])

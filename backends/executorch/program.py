"""A .pte as a program of the backend protocol, whichever runtime loads it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from texeltwin.formats.executorch.flat import Record
from texeltwin.formats.executorch.program import dim_order, inverse
from texeltwin.formats.executorch.schemas import PROGRAM
from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.errors import LimitError
from texeltwin.reference.graph import Graph
from texeltwin.reference.protocol import Arguments
from texeltwin.reference.strides import Arrangement, arranged

# The kinds of output that a graph has a tensor for.
_NUMERIC = ("Tensor", "Int", "Double", "Bool")


class Signature(NamedTuple):
    """What a file declares of a method."""

    inputs: list[Record]
    outputs: list[Record]
    delegates: set[str]
    is_first_method: bool


@dataclass(frozen=True)
class Executable:
    """A .pte, the method to run, and its .ptd file if it has one."""

    data: bytes
    method: str = "forward"
    weights: bytes = b""

    @functools.cached_property
    def signature(self) -> Signature:
        plans = PROGRAM.decode(memoryview(self.data)).plans
        plan = next(x for x in plans if x.name == self.method)
        inputs, outputs = (
            [plan.values[i].value for i in own] for own in (plan.inputs, plan.outputs)
        )
        return Signature(inputs, outputs, {x.id for x in plan.delegates}, plan is plans[0])


def method_inputs(declared: Sequence[Record], arguments: Arguments) -> list[Any]:
    """A value for each of a method's inputs. Each array lies in memory in the file's dim order."""
    given, values = iter(arguments), list[Any]()
    for entry in declared:
        if entry.kind != "Tensor":  # A graph has no input for any but an integer.
            values.append(next(given) if entry.kind == "Int" else getattr(entry, "value", None))
        elif isinstance(x := next(given), int):  # The runtime takes no plain one that varies.
            values.append(np.array([x], np.int32))
        else:
            values.append(arranged(x, Arrangement(tuple(dim_order(entry)), None)))
    return values


class Method(Protocol):
    """A loaded method, with its state."""

    def run(self, inputs: Sequence[Any], shapes: Callable[[], Sequence[Shape]]) -> Sequence[Any]:
        """`shapes` gives those that the outputs should have, for a runtime that does not say."""


class Runtime(Protocol):
    def load(self, executable: Executable, is_stateful: bool) -> Method: ...


class ExecuTorchProgram:
    def __init__(
        self,
        runtime: Runtime,
        executable: Executable,
        graph: Graph,
        guard: Callable[[Arguments], object] | None = None,
    ) -> None:
        """`guard` raises LimitError for arguments that the program was not made for."""
        self._graph, self._guard = graph, guard
        self.inputs, outputs, *_ = executable.signature
        self._kept = [i for i, x in enumerate(outputs) if x.kind in _NUMERIC]
        self._ranks = [len(getattr(outputs[i], "sizes", ())) for i in self._kept]
        self._load = functools.partial(runtime.load, executable, bool(graph.states))
        self.method: Method | None = self._load()

    def _order(self, position: int) -> Shape | None:
        """How an intermediate's dims lie in the file, if the output is one."""
        file, name = self._graph.file, self._graph.outputs[position]
        is_further = file is not None and position >= file.output_count
        return file.held[file.intermediates[name]].order if file and is_further else None

    def _shapes(self, arguments: Arguments) -> list[Shape]:
        metas, shapes = self._graph.infer(arguments), []
        for i, (name, rank) in enumerate(zip(self._graph.outputs, self._ranks)):
            shape, order = metas[name].shape, self._order(i)
            shape = tuple(shape[dim] for dim in order) if order else shape
            shapes.append(shape if len(shape) == rank else (1,) * rank)
        return shapes

    def _as_output(self, position: int, given: Any) -> Array:
        (shape, dtype), file = self._graph.bounds[self._graph.outputs[position]], self._graph.file
        if not isinstance(given, np.ndarray):
            return np.array(given, dtype)
        if not file or position < file.output_count:
            return given
        # A delegate holds rank 0 as rank 1, and may hand a tensor over in a wider dtype.
        order, array = self._order(position), given.astype(dtype, copy=False)
        if order and len(order) == array.ndim:
            return array.transpose(inverse(order))
        return array.reshape(shape) if array.size == 1 and {*shape} <= {1} else array

    def run(self, arguments: Arguments) -> list[Array]:
        if not self.method:
            raise LimitError("the program is closed")
        if self._guard:
            self._guard(arguments)
        inputs = method_inputs(self.inputs, arguments)
        outputs = self.method.run(inputs, lambda: self._shapes(arguments))
        return [self._as_output(i, outputs[at]) for i, at in enumerate(self._kept)]

    def reset(self) -> None:
        if self._graph.states:
            self.method = self._load()

    def close(self) -> None:
        self.method = None

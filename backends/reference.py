"""The NumPy twin as a backend."""

from texeltwin.reference.dtypes import Array
from texeltwin.reference.graph import Graph
from texeltwin.reference.interpreter import run
from texeltwin.reference.protocol import Arguments, Options


class ReferenceProgram:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._state: dict[str, Array] = {}

    def run(self, arguments: Arguments) -> list[Array]:
        outputs, state = run(self._graph, arguments, self._state)
        self._state = {name: array.copy() for name, array in state.items()}
        return [array.copy() for array in outputs]

    def reset(self) -> None:
        self._state = {}

    def close(self) -> None:
        self._state = {}


class ReferenceBackend:
    description = "the NumPy reference, on the CPU"

    def compile(self, graph: Graph, options: Options) -> ReferenceProgram:
        return ReferenceProgram(graph)

    def close(self) -> None:
        pass

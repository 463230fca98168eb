"""A graph as a PyTorch module in its own dtypes, to export or to run in eager mode."""

from typing import Any

import torch
from torch import Tensor

from texeltwin.backends.support import Support
from texeltwin.formats.torch_source import IMPORTS, model_source, variables
from texeltwin.reference.dtypes import Array
from texeltwin.reference.errors import LimitError
from texeltwin.reference.graph import Graph
from texeltwin.reference.inputs import IntInput
from texeltwin.reference.ops.symbolic import sym_formula
from texeltwin.reference.protocol import Arguments, Options


def _within(value: Any, low: int, high: int) -> Any:
    """Tell the exporter the range of an integer that is read from a tensor."""
    for condition in (value >= low, value <= high):
        torch._check(condition)
    return value


def as_tensors(arguments: Arguments) -> list[Tensor]:
    """An integer goes as a tensor of one element: ExecuTorch takes no plain one that varies."""
    return [
        torch.tensor([x], dtype=torch.int32) if isinstance(x, int) else torch.from_numpy(x.copy())
        for x in arguments
    ]


class GraphModule(torch.nn.Module):
    """The graph as a module. Call it with `as_tensors(arguments)`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._inputs, names = graph.inputs, variables(graph)
        # Export fixes the sizes that a formula reads, or else refuses.
        self._globals: dict[str, Any] = {"within": _within, "sym_formula": sym_formula}
        exec(f"{IMPORTS}\n{model_source(graph)}", self._globals)
        for name, array in graph.constants.items():
            self.register_buffer(names[name], torch.from_numpy(array.copy()))
        # The exporter does not see the state, so only eager mode can have any.
        self._globals |= {names[x.name]: torch.from_numpy(x.start.copy()) for x in graph.states}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        self._globals.update(self.named_buffers(remove_duplicate=False))
        given = (
            _within(a[0].item(), x.low, x.high) if isinstance(x, IntInput) else a
            for x, a in zip(self._inputs, inputs)
        )
        return tuple(self._globals["model"](*given))


class EagerProgram:
    def __init__(self, graph: Graph) -> None:
        self._module = GraphModule(graph)

    def run(self, arguments: Arguments) -> list[Array]:
        try:
            return [x.numpy().copy() for x in self._module(*as_tensors(arguments))]
        except (RuntimeError, IndexError) as error:
            # PyTorch lacks some kernels, and invalid data has no true result.
            raise LimitError(str(error)) from None

    def reset(self) -> None:
        pass

    def close(self) -> None:
        pass


class EagerBackend:
    """A second opinion: a finding in ExecuTorch stands only if this backend passes its case."""

    description = f"eager PyTorch {torch.__version__}"
    support = Support(state=False, forks=True)

    def compile(self, graph: Graph, options: Options) -> EagerProgram:
        return EagerProgram(graph)

    def close(self) -> None:
        pass

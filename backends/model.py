"""A compiled graph as users call it."""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from texeltwin.backends.registry import resolve
from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.errors import Error
from texeltwin.reference.graph import Graph
from texeltwin.reference.inputs import as_arguments
from texeltwin.reference.protocol import Arguments, Backend, Options, Program
from texeltwin.reference.rewrite import in_precision, pruned

_REMEMBERED_SHAPES = 1024


def _guard_checker(graph: Graph) -> Callable[[Arguments], None]:
    """A backend need not know of guards, and may have planned for shapes that they rule out."""
    if not graph.guards:
        return lambda _: None
    states = tuple(replace(state, next=state.name) for state in graph.states)
    guards_only = pruned(replace(graph, outputs=(), states=states))

    def check(given: Sequence[Shape | int | Array]) -> None:
        metas = guards_only.infer(given)
        for guard in graph.guards:
            if guard.warns and not guard.holds(metas):
                warnings.warn(guard.reason, stacklevel=1)

    if any(node.reads_data for node in guards_only.nodes):
        return check
    once = functools.lru_cache(_REMEMBERED_SHAPES)(check)
    return lambda given: once(tuple([x if isinstance(x, int) else x.shape for x in given]))


class Model:
    """Call it with arrays or tensors. It gives a tuple of NumPy arrays that the caller owns."""

    def __init__(self, graph: Graph, program: Program, device: str) -> None:
        self.device = device
        self._inputs, self._replaced = graph.inputs, graph.replaced_dtypes
        self._check_guards = _guard_checker(graph)
        self._program: Program | None = program
        self._lock, self._process = threading.Lock(), os.getpid()

    @property
    def program(self) -> Program:
        if self._program is None:
            raise Error("the model is closed")
        if self._process != os.getpid():
            raise Error("a model does not survive a fork: compile it again in this process")
        return self._program

    def __call__(self, *inputs: Any) -> tuple[Array, ...]:
        arguments = as_arguments(self._inputs, inputs, self._replaced)
        self._check_guards(arguments)
        with self._lock:
            return tuple(self.program.run(arguments))

    def reset(self) -> None:
        """Put the state back to its start."""
        with self._lock:
            self.program.reset()

    def close(self) -> None:
        with self._lock:
            if self._program is not None:
                self._program.close()
                self._program = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def compile(  # noqa: A001
    graph: Graph,
    backend: str | Backend = "vulkan",
    *,
    precision: str | None = None,
    keep_fp32: Sequence[str] = (),
    storage: str | None = None,
    packed_dim: int | None = None,
    device: int | str | None = None,
    shaders: str | Path | None = None,
) -> Model:
    """Build a graph once, to run at any shape within its bounds."""
    if not isinstance(graph, Graph):
        raise Error(f"expected a graph from from_torch or load, not {type(graph).__name__}")
    options = Options(storage=storage, packed_dim=packed_dim)
    # Validated here, so that every backend refuses the same graphs.
    runnable = in_precision(graph, precision, keep_fp32).validated()
    opened = resolve(backend, device, Path(shaders) if shaders else None)
    return Model(graph, opened.compile(runnable, options), opened.description)

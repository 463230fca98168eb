"""What someone else's backend says that it can run."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from texeltwin.reference.arithmetic import Arithmetic
from texeltwin.reference.dtypes import DTYPES
from texeltwin.reference.errors import LimitError, UnsupportedError, require
from texeltwin.reference.graph import Graph
from texeltwin.reference.inputs import Dim, Input
from texeltwin.reference.op import Meta
from texeltwin.reference.ops import OPS
from texeltwin.reference.protocol import Backend, Options, Program


@dataclass(frozen=True)
class Support:
    """A backend's `support` attribute. Nothing outside it is generated, or reaches the backend."""

    ops: Collection[str] = tuple(OPS)
    dtypes: Collection[str] = DTYPES
    # One build that runs at several shapes.
    resize: bool = True
    # Tensors that last between runs.
    state: bool = True
    # Integers that are known only at run time, as inputs, nodes and attributes.
    symbols: bool = True
    # Tensors with no elements.
    empty: bool = True
    # Whether to draw storages, packings and `Options`. Most backends choose their own.
    layouts: bool = False
    # The most nodes that a generated graph may have.
    max_nodes: int = 4
    # Any further condition. It is pickled, so it must be a function that can be imported.
    accepts: Callable[[Graph], bool] | None = None
    # Opening it takes no device, so a forked copy can take over at once after a crash.
    forks: bool = False

    def __post_init__(self) -> None:
        for name, known in (("ops", OPS), ("dtypes", DTYPES)):
            given = getattr(self, name)
            require(given and not isinstance(given, str), f"{name} must be a list of names")
            unknown = sorted(set(given).difference(known))
            require(not unknown, f"unknown {name}: {', '.join(unknown)}")
            # In a fixed order, so that a seed gives the same cases in every process.
            object.__setattr__(self, name, tuple(x for x in known if x in given))
        require(self.max_nodes > 0, "max_nodes must be at least 1")

    def usable(self, ops: Collection[str]) -> tuple[str, ...]:
        """The given ops that the backend supports in at least one dtype."""
        kept = tuple(x for x in ops if x in self.ops and set(OPS[x].dtypes) & set(self.dtypes))
        require(kept, f"the backend supports none of these ops, only: {', '.join(self.ops)}")
        return kept

    def lacks(self, graph: Graph) -> Iterator[str]:
        yield from (x.op for x in graph.tensor_nodes if x.op not in self.ops)
        tensors = [x for x in graph.bounds.values() if isinstance(x, Meta)]
        yield from (x.dtype for x in tensors if x.dtype not in self.dtypes)
        dims = (dim for x in graph.inputs if isinstance(x, Input) for dim in x.dims)
        if not self.resize and any(isinstance(dim, Dim) for dim in dims):
            yield "resizing"
        if not self.state and graph.states:
            yield "state"
        if not self.symbols and len(tensors) < len(graph.bounds):
            yield "symbolic integers"
        if not self.empty and any(0 in x.shape for x in tensors):
            yield "empty tensors"


class Guarded:
    """Someone else's backend, which declines what it has not said that it supports."""

    def __init__(self, backend: Backend, arithmetic: Arithmetic | None = None) -> None:
        missing = [x for x in ("description", "compile", "close") if not hasattr(backend, x)]
        require(not missing, f"{backend!r} is not a backend: it has no {', '.join(missing)}")
        self.support: Support = getattr(backend, "support", Support())
        require(isinstance(self.support, Support), "a backend's support must be a tt.Support")
        self.has_claims = hasattr(backend, "support")
        self.arithmetic = arithmetic or getattr(backend, "arithmetic", Arithmetic())
        require(isinstance(self.arithmetic, Arithmetic), "its arithmetic must be a tt.Arithmetic")
        self.runs_files = bool(getattr(backend, "runs_files", False))
        for hook in ("witness", "bug_report", "prefetch", "set_timeout"):
            setattr(self, hook, getattr(backend, hook, None))
        # Reports name a looser arithmetic, so that a pass does not hide what was allowed.
        looser = f", judged with {self.arithmetic}" if str(self.arithmetic) else ""
        self._backend, self.description = backend, f"{backend.description}{looser}"

    def compile(self, graph: Graph, options: Options) -> Program:
        # A file runs as it is. `support` limits only the graphs that need writing.
        if graph.file and self.runs_files:
            return self._backend.compile(graph, options)
        if lacking := dict.fromkeys(self.support.lacks(graph)):
            raise LimitError(f"{self.description} does not support {', '.join(lacking)}")
        try:
            return self._backend.compile(graph, options)
        except UnsupportedError as error:
            if self.support.accepts and not self.support.accepts(graph):
                raise LimitError(str(error)) from error
            raise

    def close(self) -> None:
        self._backend.close()


class BackendInfo(NamedTuple):
    """What a backend says of itself, as data that another process can have."""

    description: str
    # None for our own backends, which take every graph that the fuzzer can draw.
    support: Support | None
    witness: str | None
    has_bug_report: bool
    # Its programs cannot be observed, so only reducing a case finds the guilty node.
    is_black_box: bool
    # It runs the very file that a graph was read from.
    runs_files: bool
    # It runs programs elsewhere, so it takes them in batches and detects hangs itself.
    is_remote: bool

    @classmethod
    def of(cls, backend: Backend) -> "BackendInfo":
        names = ("support", "witness", "bug_report", "is_observable")
        support, witness, report, is_observable = (getattr(backend, x, None) for x in names)
        hooks = (bool(getattr(backend, x, None)) for x in ("runs_files", "set_timeout"))
        return cls(backend.description, support, witness, bool(report), not is_observable, *hooks)

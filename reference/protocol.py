"""What the judge needs of a backend, and what more it can use."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntFlag
from typing import NamedTuple, Protocol, runtime_checkable

from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.errors import Error
from texeltwin.reference.graph import Graph, Placement
from texeltwin.reference.layout import PACKED_DIMS, STORAGES, Layout

Arguments = Sequence[Array | int]


@dataclass(frozen=True)
class Options:
    """How to build a graph. A backend ignores what does not apply to it."""

    # These two override the graph's placements, for every tensor that can be stored so.
    storage: str | None = None
    packed_dim: int | None = None
    # Device limits to lower and features to switch off, by name.
    limits: Mapping[str, int] = field(default_factory=dict)
    # By a node's output: which of its kernels to run, counted modulo the number that apply.
    variants: Mapping[str, int] = field(default_factory=dict)
    # The outputs of the nodes whose shaders have their parameters compiled in. None means all.
    specialized: tuple[str, ...] | None = None
    # Poison whatever must not be read, put guards after each tensor, and watch for each Hazard.
    poison: bool = False

    def __post_init__(self) -> None:
        if self.storage not in (None, *STORAGES):
            raise Error(f"storage must be one of {', '.join(STORAGES)}, not {self.storage!r}")
        if self.packed_dim not in (None, *range(len(PACKED_DIMS))):
            raise Error(
                f"packed_dim must be 0 (width), 1 (height) or 2 (channels), not {self.packed_dim!r}"
            )


class Program(Protocol):
    """A compiled graph."""

    def run(self, arguments: Arguments) -> Sequence[Array]:
        """Give outputs that the caller owns, and advance the state unless this raises.

        The arguments stay the caller's, and need not be contiguous.
        """

    def reset(self) -> None:
        """Put the state back to its start."""

    def close(self) -> None: ...


class Backend(Protocol):
    """It may also have `support`, `arithmetic` and hooks (docs/testing-your-runtime.md)."""

    @property
    def description(self) -> str:
        """What runs the graphs, down to the device."""

    def compile(self, graph: Graph, options: Options) -> Program:
        """Raises LimitError, naming the limit, for a graph that it supports but cannot run."""

    def close(self) -> None: ...


class Hazard(IntFlag):
    """What a shader may do with no wrong result on this device, and yet fail on another."""

    NONE = 0
    # It read outside a tensor.
    STRAY_READ = 1
    # It indexed past one of its own arrays or vectors.
    OVERRUN = 2
    # Two invocations met in shared memory, one writing, with no barrier between.
    RACE = 4


@dataclass(frozen=True)
class Observation:
    """A tensor's raw memory, copied out right after it was written."""

    # The graph value that it holds.
    name: str
    layout: Layout
    # As `layout.pack` gives it.
    memory: Array
    shaders: tuple[str, ...]
    # The outputs of the nodes that those shaders computed. Empty for an upload or a prepack.
    covers: tuple[str, ...] = ()
    # For a convolution weight, the method and groups that it was prepacked with.
    prepacked: tuple[str, int] | None = None
    # The first position outside the tensor whose poison was overwritten.
    stray_write: Shape | None = None
    hazards: Hazard = Hazard.NONE

    @property
    def label(self) -> str:
        return " then ".join(dict.fromkeys(self.shaders))


def placements_of(observations: Iterable[Observation]) -> dict[str, Placement]:
    """Those that would store each tensor as it was seen."""
    layouts = ((x.name, x.layout) for x in observations if x.layout.packed_dim < len(PACKED_DIMS))
    return {name: Placement(x.storage, x.packed_dim, x.axis_map) for name, x in layouts}


class Command(NamedTuple):
    """The byte ranges, each (allocation, start, end), that one recorded dispatch touches."""

    shader: str
    reads: tuple[tuple[int, int, int], ...]
    writes: tuple[tuple[int, int, int], ...]
    # Along x.
    workgroups: int


class Timing(NamedTuple):
    """One shader's part in a run, in seconds. `name` is the value that it works on."""

    shader: str
    name: str
    start: float
    duration: float


@runtime_checkable
class Observable(Protocol):
    """A program that shows its work, so that each dispatch can be judged on its real inputs."""

    @property
    def repeatable(self) -> bool:
        """Whether the same inputs must give the same bits."""

    def prepacked(self) -> Iterator[Observation]:
        """The constants, as the device holds them."""

    def observe(self, arguments: Arguments) -> Iterator[Observation]:
        """Run without advancing the state. Gives the inputs, then results in graph order."""

    def commands(self) -> Sequence[Command | None]:
        """What the last `run` submitted, with None for each barrier."""

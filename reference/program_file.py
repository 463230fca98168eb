"""The ExecuTorch program that a graph was read from, for a runtime that runs those very bytes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from texeltwin.reference.dtypes import Shape

# The scope of the program's own values and instructions. That of a delegate's blob is the number of
# the instruction that calls it.
PROGRAM_SCOPE = -1


class Site(NamedTuple):
    """A value in a program file: its scope, and its number there."""

    scope: int
    number: int


class Held(NamedTuple):
    """What a site holds: a value of the graph, with its dims in this order if one is given."""

    name: str
    order: Shape | None = None


@dataclass(frozen=True, eq=False, repr=False)
class ProgramFile:
    data: bytes
    method: str
    # A .ptd file with all the weights that are kept outside it.
    weights: bytes
    # Any output of the graph after this many is one of the `intermediates`.
    output_count: int
    held: Mapping[Site, Held] = field(default_factory=dict)
    # The graph's values that a copy of the file can give as further outputs.
    intermediates: Mapping[str, Site] = field(default_factory=dict)

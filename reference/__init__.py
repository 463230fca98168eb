"""The specification, in NumPy alone: layouts, graphs, and each op's shape, value and bound."""

from texeltwin.reference.arithmetic import Arithmetic
from texeltwin.reference.errors import DataError, DeviceError, Error, LimitError, UnsupportedError
from texeltwin.reference.graph import Graph, Node, Placement, State, Sym
from texeltwin.reference.inputs import Dim, Input, IntInput
from texeltwin.reference.layout import Layout
from texeltwin.reference.prepack import prepack_bias, prepack_conv
from texeltwin.reference.protocol import Backend, Options, Program

__all__ = [
    "Arithmetic",
    "Backend",
    "DataError",
    "DeviceError",
    "Dim",
    "Error",
    "Graph",
    "Input",
    "IntInput",
    "Layout",
    "LimitError",
    "Node",
    "Options",
    "Placement",
    "Program",
    "State",
    "Sym",
    "UnsupportedError",
    "prepack_bias",
    "prepack_conv",
]

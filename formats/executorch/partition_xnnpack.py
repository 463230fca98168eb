"""What ExecuTorch's XNNPACK partitioner accepts, of the nodes that can be written for it.

It follows `partition/config` of ExecuTorch 1.5, with its default options.
"""

from collections.abc import Callable
from typing import Any

from texeltwin.formats.executorch.blob import expressible, is_dynamic
from texeltwin.reference.graph import Graph, Node


def _matmul(graph: Graph, node: Node) -> bool:
    """One `mm`, `addmm` or `bmm`. The exporter splits any other product into several nodes."""
    a, b, *bias = (graph.bounds[x].shape for x in node.needs)
    if len(a) == len(b) == 3:
        return a[0] == b[0] and not bias
    constant = all(x in graph.constants for x in node.needs[1:])
    return len(a) == len(b) == 2 and constant and bias in ([], [b[1:]])


def _is_last(graph: Graph, node: Node) -> bool:
    return bool(node.attrs["dim"] == len(graph.bounds[node.output].shape) - 1)


_CONDITIONS: dict[str, Callable[[Graph, Node], Any]] = {
    # A cast stays on the CPU, a clone is dropped, and a select becomes a slice and a squeeze.
    **dict.fromkeys(("cast", "clone", "select"), lambda graph, node: False),
    "cat": lambda graph, node: len(set(node.inputs)) > 1,
    "gelu": lambda graph, node: graph.bounds[node.output].dtype != "float16",
    "matmul": _matmul,
    "max_pool2d": lambda graph, node: all(
        map(int.__le__, node.attrs["stride"], node.attrs["kernel"])
    ),
    "softmax": _is_last,
    "unsqueeze": _is_last,
    "upsample_bilinear2d": lambda graph, node: not is_dynamic(graph),
}


def check(graph: Graph, node: Node) -> None:
    condition = _CONDITIONS.get(node.op)
    expressible(not condition or condition(graph, node), "the partitioner does not take it")

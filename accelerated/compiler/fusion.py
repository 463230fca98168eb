"""Which nodes can run in the epilogue of a convolution or a matrix product."""

from collections import Counter
from collections.abc import Iterator

from texeltwin.reference.dtypes import FLOATS
from texeltwin.reference.graph import Graph, Node
from texeltwin.reference.op import Meta
from texeltwin.reference.ops import OPS

ACTIVATIONS = (
    "relu",
    "clamp",
    "leaky_relu",
    "sigmoid",
    "silu",
    "hardswish",
    "hardsigmoid",
    "gelu",
    "gelu_tanh",
)
# An epilogue has each of these stages at most once, in this order.
_STAGES = {"batch_norm": 1, "add": 2, **dict.fromkeys(ACTIVATIONS, 3)}


def _can_follow(graph: Graph, chain: list[Node], node: Node) -> bool:
    last, head = chain[-1], chain[0]
    if _STAGES.get(node.op, 0) <= _STAGES.get(last.op, 0):
        return False
    # A tensor that the user placed in a layout of its own has to exist.
    if graph.placements.get(last.output) not in (None, graph.placements.get(node.output)):
        return False
    if node.op == "add":
        return True
    first, *others = node.inputs
    if node.op == "batch_norm":
        return head.op == "convolution" and all(x in graph.constants for x in others)
    return first == last.output and not any(isinstance(x, str) for x in others)


def chains(graph: Graph) -> Iterator[list[Node]]:
    """Every tensor node, in runs that may fuse. A run comes where its last node does."""
    tensor_nodes = [node for node in graph.nodes if node.op in OPS]
    uses = Counter([*graph.results, *(name for node in tensor_nodes for name in node.needs)])
    growing: dict[str, list[Node]] = {}
    ending: dict[str, list[Node]] = {}
    for node in tensor_nodes:
        chain = [node]
        for name in node.needs:
            if name in growing and uses[name] == 1 and _can_follow(graph, growing[name], node):
                del growing[name]
                chain = [*ending.pop(name), node]
                break
        ending[node.output] = chain
        head: Meta = graph.bounds[chain[0].output]
        if chain[0].op in ("convolution", "matmul") and head.dtype in FLOATS:
            growing[node.output] = chain
    yield from ending.values()

"""Finds the nodes that can run in the epilogue of a convolution or a matrix product."""

from collections import Counter
from collections.abc import Iterator

from texeltwin.reference.dtypes import FLOATS
from texeltwin.reference.graph import Graph, Node
from texeltwin.reference.op import EpilogueStage
from texeltwin.reference.ops import OPS


def _can_follow(graph: Graph, chain: list[Node], node: Node) -> bool:
    last, stage = chain[-1], OPS[node.op].fuses_as
    if stage not in OPS[chain[0].op].epilogue or stage <= (OPS[last.op].fuses_as or 0):
        return False
    # A tensor that the user placed in a layout of its own has to exist.
    if graph.placements.get(last.output) not in (None, graph.placements.get(node.output)):
        return False
    first, *others = node.inputs
    if stage is EpilogueStage.NORM:
        return all(x in graph.constants for x in others)
    if stage is EpilogueStage.ACTIVATION:
        return first == last.output and not any(isinstance(x, str) for x in others)
    return True


def chains(graph: Graph) -> Iterator[list[Node]]:
    """Every tensor node, in chains that may fuse. A chain comes where its last node does."""
    tensor_nodes = [node for node in graph.nodes if node.op in OPS]
    uses = Counter([*graph.results, *(name for node in tensor_nodes for name in node.needs)])
    by_result: dict[str, list[Node]] = {}
    extensible: set[str] = set()
    for node in tensor_nodes:
        chain = [node]
        for name in node.needs:
            if name in extensible and uses[name] == 1 and _can_follow(graph, by_result[name], node):
                chain = [*by_result.pop(name), node]
                break
        by_result[node.output] = chain
        if OPS[chain[0].op].epilogue and graph.bounds[chain[0].output].dtype in FLOATS:
            extensible.add(node.output)
    yield from by_result.values()

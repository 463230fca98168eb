"""Which nodes stay in fp32 when a graph runs in fp16, and what becomes of large numbers."""

import fnmatch
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from texeltwin.reference.dtypes import FLOATS, Array, dtype_of, narrow
from texeltwin.reference.errors import require
from texeltwin.reference.graph import Graph, Node
from texeltwin.reference.op import Meta

FP16_MAX = float(np.finfo("float16").max)


def saturated(array: Array, dtype: str) -> Array:
    """Convert floats, keeping finite ones finite: a mask of -1e9 times 0 must not become NaN."""
    if dtype_of(array) not in FLOATS:
        return array
    result = narrow(array, dtype)
    if result.itemsize < array.itemsize and np.isinf(result).any():
        largest = np.finfo(dtype).max
        result = np.where(np.isinf(array), result, result.clip(-largest, largest))
    return result


def with_fp16_numbers(node: Node) -> Node:
    if not node.definition.saturates:
        return node
    inputs = (
        max(-FP16_MAX, min(x, FP16_MAX)) if _is_past_fp16(x) else x  # type: ignore[type-var]
        for x in node.inputs
    )
    return replace(node, inputs=tuple(inputs))


def _is_past_fp16(x: object) -> bool:
    return isinstance(x, int | float) and FP16_MAX < abs(x) < math.inf


def makes_a_mask(node: Node) -> bool:
    """Whether a node is like `(1 - mask) * -1e9`, whose result must stay finite in fp16."""
    negative = (x for x in node.inputs if isinstance(x, int | float) and x < 0)
    op = node.definition
    return (op.multiplies or op.saturates) and any(map(_is_past_fp16, negative))


def _is_within(origin: str, module: str) -> bool:
    return fnmatch.fnmatchcase(f".{origin}.", f"*.{module}.*")


def fp32_nodes(graph: Graph, modules: Sequence[str]) -> set[str]:
    """The outputs of the nodes that stay in fp32: those marked so, and those in these modules.

    As under PyTorch's type promotion, what follows such a module or a cast from fp16 is fp32 too,
    up to the next product.
    """
    origins = {node.origin for node in graph.nodes}
    kept = {module: {x for x in origins if _is_within(x, module)} for module in modules}
    for module, found in kept.items():
        require(found, f"cannot keep {module!r} in fp32: no node comes from such a module")
    named = set().union(*kept.values())
    promoted: set[str] = set()
    chosen: set[str] = set()
    for node in graph.tensor_nodes:
        metas = ((x, graph.bounds[x]) for x in node.needs)
        floats = {x: m.dtype for x, m in metas if isinstance(m, Meta) and m.dtype in FLOATS}
        # A product runs in fp32 only if both its factors are.
        factors = [x in promoted for x in node.needs[:2]]
        follows = all(factors) if node.definition.is_product else not promoted.isdisjoint(floats)
        widens = node.definition.converts and "float16" in floats.values()
        if follows or widens or node.origin in named:
            chosen.add(node.output)
            if graph.bounds[node.output].dtype == "float32":
                promoted.add(node.output)
        elif node.fp32 or (node.definition.multiplies and makes_a_mask(node)):
            chosen.add(node.output)
    return chosen

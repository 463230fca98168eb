"""Marks the nodes that stay in fp32 when a graph runs in fp16 (docs/pytorch.md).

They are the nodes inside one ATen op, which PyTorch's kernels compute in fp32, and those in a span:
the calls that follow a model's own cast to float32. In an fp32 model, `.to(x.dtype)` is traced as
the same cast, so nothing shows where a span ends. It is taken to last while the module that began
it is running, up to a product with a tensor from outside the span.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from texeltwin.formats.builder import Builder, Formula, Tensor, map_nested
from texeltwin.reference.dtypes import FLOATS
from texeltwin.reference.graph import Node
from texeltwin.reference.ops import OPS

# The dtype argument of these ops says nothing about precision.
_FILLS = ("empty", "full", "ones", "scalar_tensor", "zeros")
# Inside these ops nothing needs more range or precision than the result, and they are common.
_FINE_IN_FP16 = ("group_norm", "instance_norm", "native_group_norm", "pow")


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _continued(b: Builder, floats: Sequence[Tensor], multiplies: bool) -> str | None:
    """The span that a call on these tensors belongs to, as the path of its module."""
    here = b.origin

    def reaches(x: Tensor) -> bool:
        return x.span is not None and (not x.span or f"{here}.".startswith(f"{x.span}."))

    spans = [str(x.span) for x in floats if reaches(x)]
    outside = [x for x in floats if not reaches(x)]
    if not spans or (multiplies and outside):
        return None
    # A submodule leaves the span on meeting another tensor, or all later layers would be in it.
    joins = here not in spans and any(x.data is None for x in outside)
    return None if joins else min(spans, key=len)


def _inner_nodes(b: Builder, nodes: Sequence[Node]) -> set[str]:
    """The nodes of one call that must be fp32, lest a result be rounded and then computed on."""
    computed: set[str] = set()
    inner: set[str] = set()
    for node in nodes:
        op, follows = node.definition, [x in computed for x in node.needs if b.dtype(x) in FLOATS]
        if op.is_product:
            rounds = len(follows) > 1 and all(follows[:2])
        else:
            rounds = not (op.moves or op.fills or op.converts)
        # A float that is cast to an integer may be a position, which fp16 would move.
        if any(follows) and (rounds or (op.converts and b.dtype(node.output) not in FLOATS)):
            inner.add(node.output)
        if rounds or (any(follows) and not op.is_product):
            computed.add(node.output)
    for node in reversed(nodes):
        if node.output in inner:
            inner.update(x for x in node.needs if x in computed or b.dtype(x) in FLOATS)
        if node.definition.is_product and node.output not in computed:
            inner.discard(node.output)
    return inner & {node.output for node in nodes}


def marked(b: Builder, op: str, arguments: Sequence[Any], call: Callable[[], Any]) -> Any:
    """Run `call`, which adds the nodes of one ATen call, and mark those that stay in fp32."""
    if b.recorded is not None:  # This call is a part of another.
        return call()
    b.recorded = recorded = dict[str, Node]()
    try:
        result = call()
    finally:
        b.recorded = None
    nodes = [node for node in recorded.values() if node.op in OPS]
    stem, given = op.split(".")[min(1, op.count("."))], list(_leaves(arguments))
    floats = [x for x in given if isinstance(x, Tensor) and x.dtype in FLOATS]
    span = _continued(b, floats, any(node.definition.is_product for node in nodes))
    if stem == "type_as" or op == "aten.to.other":
        span = arguments[1].span
    elif span is None and not any(fill in stem for fill in _FILLS):
        # PyTorch also makes float32 from integers, whatever the model's dtype.
        span = b.origin if "float32" in given or not floats else None
    # A float computed from sizes is a Python number in the model, so it too is never rounded.
    if span is not None or any(isinstance(x, Formula) for x in given):
        b.fp32.update(node.output for node in nodes)
    elif stem not in _FINE_IN_FP16:
        b.fp32 |= _inner_nodes(b, nodes)
    return map_nested(lambda x: replace(x, span=span) if isinstance(x, Tensor) else x, result)

"""The traits of a case: what is unusual about it, such as a NaN, and how to take each away.

A black box names no shader, so two faults of one op differ only in the traits that they need.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from texeltwin.formats.case import Case
from texeltwin.fuzz.reduce.edits import with_tensors
from texeltwin.fuzz.verdicts.ordinary import arrays_of, with_elements, with_small_numbers
from texeltwin.reference.dtypes import Array
from texeltwin.reference.graph import Node
from texeltwin.reference.inputs import Input
from texeltwin.reference.ops import OPS
from texeltwin.reference.strides import arranged, arrangement

# Takes a trait away. The case that it gives may be invalid.
Removal = Callable[[Case], Case]
# Gives the traits that a case has, by name.
Traits = Callable[[Case], dict[str, Removal]]

# By trait: which elements have it. The rarest come first.
_ELEMENTS: dict[str, Callable[[Array], Any]] = {
    "NaN": np.isnan,
    "infinity": np.isinf,
    "large values": lambda x: (
        np.isfinite(x) & (abs(x.astype(float)) > (16 if _is_float(x) else 1024))
    ),
    "small values": lambda x: (x != 0) & (abs(x.astype(float)) < 1 / 64),
    "zeros": lambda x: (x == 0) & _is_float(x),
    "negative values": lambda x: np.isfinite(x) & (x < 0),
}
_PLAIN_ATTRS: dict[str, Any] = {
    **dict.fromkeys(("stride", "dilation", "groups", "step", "alpha"), 1),
    **dict.fromkeys(("padding", "output_padding", "start"), 0),
    **dict.fromkeys(("ceil_mode", "transposed", "align_corners", "count_include_pad"), False),
    **dict.fromkeys(("divisor", "scales"), None),
}


def _is_float(x: Array) -> bool:
    return x.dtype.kind == "f"


def _with_nodes(case: Case, change: Callable[[Node], Node]) -> Case:
    nodes = tuple(change(node) if node.op in OPS else node for node in case.graph.nodes)
    return replace(case, graph=replace(case.graph, nodes=nodes))


def _without_elements(trait: str, case: Case) -> Case:
    def replaced(x: Array) -> Array:
        if trait != "negative values":
            return with_small_numbers(x, _ELEMENTS[trait](x))
        # An index that counts from the end stays in range.
        return np.where(_ELEMENTS[trait](x), -x if _is_float(x) else ~x, x)

    return with_elements(case, replaced)


def _in_float32(case: Case) -> Case:
    def widened(node: Node) -> Node:
        wide = {"dtype": "float32"} if node.attrs.get("dtype") == "float16" else {}
        return replace(node, attrs={**node.attrs, **wide})

    case = with_tensors(case, lambda _, x: x.astype(np.float32) if _is_float(x) else x)
    return _with_nodes(case, widened)


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return (_PLAIN_ATTRS[name],) * len(value)
    return value if isinstance(value, str) else _PLAIN_ATTRS[name]


def unusual_attrs(node: Node) -> list[str]:
    return [k for k, x in node.attrs.items() if k in _PLAIN_ATTRS and x != _plain(k, x)]


def _with_plain(name: str, case: Case) -> Case:
    def change(node: Node) -> Node:
        plain = {name: _plain(name, node.attrs[name])} if name in node.attrs else {}
        return replace(node, attrs={**node.attrs, **plain})

    if name == "groups":  # Each filter must then span all the channels.
        groups = {x.inputs[1]: x.attrs[name] for x in case.graph.tensor_nodes if name in x.attrs}
        case = with_tensors(case, lambda key, x: x.repeat(groups[key], 1) if key in groups else x)
    return _with_nodes(case, change)


def _batches(case: Case) -> set[str]:
    shapes = {x.name: x.shape for x in case.graph.inputs if isinstance(x, Input)}
    weights = {x.inputs[1] for x in case.graph.nodes if "groups" in x.attrs}
    return {name for name, x in shapes.items() if len(x) == 4 and x[0] > 1} - weights


def _without_batches(case: Case) -> Case:
    batches = _batches(case)
    return with_tensors(case, lambda name, x: x[:1] if name in batches else x)


def _contiguous(case: Case) -> Case:
    steps = (
        step and [arranged(x, None) if isinstance(x, np.ndarray) else x for x in step]
        for step in case.steps
    )
    return replace(case, steps=tuple(steps))


def data_traits(case: Case) -> dict[str, Removal]:
    arrays = list(arrays_of(case))
    return {
        trait: functools.partial(_without_elements, trait)
        for trait, has in _ELEMENTS.items()
        if any(has(x).any() for x in arrays)
    }


def graph_traits(case: Case) -> dict[str, Removal]:
    found: dict[str, Removal] = {}
    if any(getattr(x, "dtype", None) == "float16" for x in case.graph.bounds.values()):
        found["float16"] = _in_float32
    if any(arrangement(x) for step in case.steps for x in step or ()):
        found["a strided input"] = _contiguous
    if _batches(case):
        found["a batch"] = _without_batches
    for name in (x for node in case.graph.tensor_nodes for x in unusual_attrs(node)):
        found[name] = functools.partial(_with_plain, name)
    return found

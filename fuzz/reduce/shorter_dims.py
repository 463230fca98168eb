"""Cases in which some dims of the inputs and constants are cut short."""

import functools
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from texeltwin.formats.case import Case
from texeltwin.fuzz.reduce.edits import all_metas, with_tensors
from texeltwin.reference.dtypes import Array
from texeltwin.reference.errors import Error
from texeltwin.reference.inputs import Input


def with_shorter_dims(case: Case, tried: Container[object]) -> Iterator[tuple[object, Case]]:
    """Each cut that is not in `tried`, with its key. A case may be invalid.

    Dims of one size may have to stay equal, so they are cut together first, then one by one.
    """
    graph = case.graph
    names = [*graph.constants, *(x.name for x in graph.inputs if isinstance(x, Input))]
    together: dict[tuple[Any, ...], list[tuple[str, int]]] = {}
    for name in names:
        shape = graph.bounds[name].shape
        for dim, length in enumerate(shape):
            for key in ((length,), (length, dim - len(shape)), (length, name, dim)):
                together.setdefault(key, []).extend([(name, dim)] if length > 1 else [])
    groups = {tuple(dims): key[0] for key, dims in together.items() if dims}
    for dims, length in sorted(groups.items(), key=lambda x: (-x[1], -len(x[0]))):
        half = length // 2
        # A long dim that fails only past some size closes in on that size by ever smaller cuts.
        closer = ((0, length - (length >> shift)) for shift in range(2, length.bit_length() - 4))
        parts = ((0, 1), (0, half), (half, length), *closer, (0, length - 1), (1, length))
        for part in dict.fromkeys(parts):
            if (attempt := (dims, length, part)) not in tried:
                smaller = with_tensors(case, functools.partial(_part, dims, slice(*part)))
                if not is_valid(smaller):
                    smaller = _with_attrs(smaller, length, part[1] - part[0])
                yield attempt, smaller


def _with_attrs(case: Case, old: int, new: int) -> Case:
    """The case with each attribute that equals the old size, as `groups` may, set to the new."""

    def changed(x: Any) -> Any:
        return tuple(map(changed, x)) if isinstance(x, tuple) else new if x == old else x

    nodes = (
        replace(x, attrs={k: changed(a) for k, a in x.attrs.items()}) for x in case.graph.nodes
    )
    return replace(case, graph=replace(case.graph, nodes=tuple(nodes)))


def _part(dims: Container[tuple[str, int]], part: slice, name: str, x: Array) -> Array:
    return np.array(x[tuple(part if (name, i) in dims else slice(None) for i in range(x.ndim))])


def is_valid(case: Case) -> bool:
    try:
        all_metas(case)
    except Error:
        return False
    return True

"""Feeds the calls in a .pt2 archive straight to the rules, which is quick and needs no PyTorch.

Anything more, such as a write through a view or an op with no rule, is left to replay.py.
"""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from texeltwin.formats import aten
from texeltwin.formats.aten.symbolic import item
from texeltwin.formats.importer import UNKNOWN, Declared, Importer, argument_names
from texeltwin.formats.pt2.archive import (
    Archive,
    Call,
    Json,
    argument_value,
    calls_of,
    dtype_name,
    name_of,
)
from texeltwin.reference.errors import UnsupportedError
from texeltwin.reference.inputs import Dim, Input
from texeltwin.reference.op import Meta

# ATen's keywords for which a rule has another name.
_KEYWORDS = {
    "attn_mask": "mask",
    "dropout_p": "dropout",
    "enable_gqa": "grouped",
    "is_causal": "causal",
    "rounding_mode": "mode",
    "unbiased": "correction",
}
_IRRELEVANT = {
    *("copy", "device", "implicit", "layout", "memory_format", "non_blocking", "output_size"),
    *("pin_memory", "sparse_grad"),
}
# A result of these ops never shares memory. Networks mostly write in place to such a result.
_FRESH = re.compile(
    r"aten\.(add|batch_norm|conv(_transpose)?[12]d|convolution|div|(group|instance|layer)_norm"
    r"|linear|matmul|mul|sub)\."
)
_IN_PLACE = re.compile(r"(aten\.\w*[^_\W])_(\.\w+)")


def _names_in(argument: Any) -> list[str]:
    if name := name_of(argument):
        return [name]
    if isinstance(argument, dict):
        argument = list(argument.values())
    return [x for part in argument for x in _names_in(part)] if isinstance(argument, list) else []


def _calls(graph: Json) -> Iterator[Call]:
    """The graph's calls, with `relu_` as `relu` where nothing else can read the memory."""
    calls = list(calls_of(graph))
    reads = Counter(_names_in([graph["outputs"], *([*x.args, *x.kwargs.values()] for x in calls)]))
    fresh: set[str] = set()
    for call in calls:
        write = _IN_PLACE.fullmatch(call.op)
        target = name_of([*call.args, *call.kwargs.values()][0]) if write else ""
        if is_private := write is not None and target in fresh and reads[target] == 1:
            call = call._replace(op=_IN_PLACE.sub(r"\1\2", call.op))
        if is_private or _FRESH.match(call.op):
            fresh.update(call.results)
        yield call


def has_rules_for(archive: Archive) -> bool:
    """`item` does not count: the range of its integer follows from checks that PyTorch solves."""
    rules = (aten.find(call.op) for call in _calls(archive.graph))
    return all(rule is not None and rule.function is not item for rule in rules)


def _arguments(call: Call, read: Callable[[Json], Any]) -> list[Any]:
    """A call's arguments by position, as its rule takes them. None stands for a default."""
    rule = aten.find(call.op)
    assert rule
    names, arguments = argument_names(rule), list(map(read, call.args))
    for name, value in zip(call.kwargs, map(read, call.kwargs.values())):
        if known := {name, f"{name}s", _KEYWORDS.get(name)}.intersection(names):
            position = names.index(str(known.pop()))
            arguments += [None] * (position + 1 - len(arguments))
            arguments[position] = value
        elif name not in _IRRELEVANT and value is not None:
            raise UnsupportedError(f"{call.op} with the argument {name}")
    return arguments


def _declared(graph: Json, name: str) -> Declared:
    meta = graph["tensor_values"].get(name)
    if meta is None:
        return None
    shape = tuple(int(size.get("as_int", UNKNOWN)) for size in meta["sizes"])
    return Meta(shape, dtype_name(meta["dtype"]))


def read_calls(archive: Archive, importer: Importer) -> list[Any]:
    """The outputs, and after them the new value of each argument that is written."""
    b, values = importer.builder, dict[str, Any]()

    def setting(kind: str, value: Any) -> str | None:
        return importer.dtype(dtype_name(value)) if kind == "as_scalar_type" else None

    def read(argument: Json) -> Any:
        return argument_value(argument, values.__getitem__, setting)

    def add(call: Call, declared: list[Declared]) -> Any:
        result = importer.call(call.op, _arguments(call, read))
        for x, meta in zip(result if isinstance(result, list) else [result], declared):
            for dim, size in enumerate(meta.shape if meta else ()):
                if size == x.shape[dim]:
                    b.know_size(x, dim, size)
        return result

    for name, x in archive.inputs.items():
        if isinstance(x, Input):
            values[name] = importer.input(x.name, x.dtype, x.dims)
        else:
            values[name] = b.int_input(x.name, Dim(x.low, x.high))
    for name, path in archive.stored.items():
        declare = b.state if path in archive.updates else b.constant
        values[name] = declare(archive.array(importer, path), path)
    for call in _calls(archive.graph):
        names = call.results or [""]
        declared = [_declared(archive.graph, name) for name in names]
        results = importer.step(call.origin, declared, functools.partial(add, call, declared))
        values.update(zip(names, results))
    for name, path in archive.stored.items():
        if path in archive.updates:
            b.update(values[name], values[archive.updates[path]])
    return archive.returned([read(x) for x in archive.graph["outputs"]])

"""Feeds the calls in a .pt2 archive straight to the rules, which is quick and needs no PyTorch.

Anything more, such as a write through a view or an op with no rule, is left to replay.py.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from texeltwin.formats import aten
from texeltwin.formats.aten.symbolic import item
from texeltwin.formats.importer import UNKNOWN, Declared, Importer, argument_names
from texeltwin.formats.pt2.archive import (
    BY_KEYWORD,
    Archive,
    Json,
    argument_value,
    dtype_name,
    name_of,
    op_name,
    origin_of,
    result_names,
)
from texeltwin.reference.errors import UnsupportedError
from texeltwin.reference.inputs import Dim, Input
from texeltwin.reference.op import Meta

# Where a rule's name for a keyword is not ATen's.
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
# A result of these never shares memory. Networks mostly write in place to such a result.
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


def _calls(graph: Json) -> Iterator[tuple[str, Json]]:
    """Each node and its op. `relu_` is `relu` where nothing else can read the memory."""
    nodes = [x for x in graph["nodes"] if op_name(x) != "aten._assert_tensor_metadata.default"]
    reads = Counter(_names_in([graph["outputs"], *(node["inputs"] for node in nodes)]))
    fresh: set[str] = set()
    for node in nodes:
        op, write = op_name(node), _IN_PLACE.fullmatch(op_name(node))
        target = name_of(node["inputs"][0]["arg"]) if write else ""
        if is_private := write is not None and target in fresh and reads[target] == 1:
            op = _IN_PLACE.sub(r"\1\2", op)
        if is_private or _FRESH.match(op):
            fresh.update(result_names(node["outputs"]))
        yield op, node


def has_rules_for(archive: Archive) -> bool:
    """The range of an integer that is read from data follows from checks that PyTorch solves."""
    rules = (aten.find(op) for op, _ in _calls(archive.graph))
    return all(rule is not None and rule.function is not item for rule in rules)


class _Calls:
    def __init__(self, importer: Importer, graph: Json) -> None:
        self._importer, self._graph = importer, graph
        self.values: dict[str, Any] = {}

    def read(self, argument: Any) -> Any:
        def setting(kind: str, value: Any) -> str | None:
            return self._importer.dtype(dtype_name(value)) if kind == "as_scalar_type" else None

        return argument_value(argument, self.values.__getitem__, setting)

    def _arguments(self, op: str, node: Json) -> list[Any]:
        """By position, as the rule takes them. It fills in what the archive leaves to default."""
        rule = aten.find(op)
        assert rule
        names, arguments = argument_names(rule), list[Any]()
        for given in node["inputs"]:
            value, name = self.read(given["arg"]), given["name"]
            if given["kind"] != BY_KEYWORD:
                arguments.append(value)
            elif known := {name, f"{name}s", _KEYWORDS.get(name)}.intersection(names):
                position = names.index(str(known.pop()))
                arguments += [None] * (position + 1 - len(arguments))
                arguments[position] = value
            elif name not in _IRRELEVANT and value is not None:
                raise UnsupportedError(f"{op} with the argument {name}")
        return arguments

    def _declared(self, name: str) -> Declared:
        meta = self._graph["tensor_values"].get(name)
        if meta is None:
            return None
        shape = tuple(int(size.get("as_int", UNKNOWN)) for size in meta["sizes"])
        return Meta(shape, dtype_name(meta["dtype"]))

    def _call(self, op: str, node: Json, declared: list[Declared]) -> Any:
        result = self._importer.call(op, self._arguments(op, node))
        for x, meta in zip(result if isinstance(result, list) else [result], declared):
            for dim, size in enumerate(meta.shape if meta else ()):
                if size == x.shape[dim]:
                    x.builder.know_size(x, dim, size)
        return result

    def run(self) -> None:
        for op, node in _calls(self._graph):
            names = result_names(node["outputs"]) or [""]
            declared = list(map(self._declared, names))
            call = functools.partial(self._call, op, node, declared)
            self.values.update(zip(names, self._importer.step(origin_of(node), declared, call)))


def read_calls(archive: Archive, importer: Importer) -> list[Any]:
    """The outputs, and after them what each argument that is written becomes."""
    calls, b = _Calls(importer, archive.graph), importer.builder
    for name, x in archive.inputs.items():
        if isinstance(x, Input):
            calls.values[name] = importer.input(x.name, x.dtype, x.dims)
        else:
            calls.values[name] = b.int_input(x.name, Dim(x.low, x.high))
    for name, path in archive.stored.items():
        declare = b.state if path in archive.updates else b.constant
        calls.values[name] = declare(archive.array(importer, path), path)
    calls.run()
    for name, path in archive.stored.items():
        if path in archive.updates:
            b.update(calls.values[name], calls.values[archive.updates[path]])
    return archive.returned([calls.read(x) for x in archive.graph["outputs"]])

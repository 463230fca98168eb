"""Feeds the calls in a .pt2 archive to the rules. Unlike a graph's, they may write in place."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from texeltwin.formats import aten
from texeltwin.formats.builder import Symbol, Tensor
from texeltwin.formats.importer import UNKNOWN, Declared, Importer, argument_names
from texeltwin.reference.errors import UnsupportedError
from texeltwin.reference.op import Meta

Json = dict[str, Any]

_DTYPES = dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32"], 1))
_DTYPES |= {8: "float64", 10: "complex64", 12: "bool", 13: "bfloat16"}
_BY_KEYWORD = 2
# Where a rule's name for a keyword is not ATen's.
_KEYWORDS = {
    "attn_mask": "mask",
    "dropout_p": "dropout",
    "enable_gqa": "grouped",
    "is_causal": "causal",
    "rounding_mode": "mode",
}
_IRRELEVANT = {
    *("copy", "device", "implicit", "layout", "memory_format", "non_blocking", "output_size"),
    *("pin_memory", "sparse_grad"),
}
# The ops whose results may share memory with their first operand.
_VIEWS = {
    *("alias", "broadcast_to", "chunk", "contiguous", "detach", "diagonal", "dropout", "expand"),
    *("expand_as", "flatten", "narrow", "permute", "reshape", "reshape_as", "select", "slice"),
    *("split", "split_with_sizes", "squeeze", "t", "to", "transpose", "type_as", "unbind"),
    *("unflatten", "unfold", "unsqueeze", "view", "view_as", "_unsafe_view", "mT", "numpy_T"),
}
# The views that a write can be carried back through, and the op that does so.
_SCATTERS = {
    "aten.slice.Tensor": "aten.slice_scatter.default",
    "aten.narrow.default": "aten.slice_scatter.default",
    "aten.select.int": "aten.select_scatter.default",
}
# By name, how many settings come before the graph that it runs as it is.
_WRAPPERS = {"higher_order.wrap_with_set_grad_enabled": 1, "higher_order.wrap_with_autocast": 4}


def dtype_name(number: int) -> str:
    return _DTYPES.get(number, "an unknown type")


def upper_size(size: Json) -> int:
    """A size, or the example of one that varies."""
    return int(size["as_int"] if "as_int" in size else size["as_expr"]["hint"]["as_int"])


def name_of(argument: Any) -> str:
    """The name of the value that an argument refers to, if it refers to one."""
    while isinstance(argument, dict) and len(argument) == 1:
        ((key, argument),) = argument.items()
        if key in ("name", "as_name"):
            return str(argument)
    return ""


class _Call(NamedTuple):
    op: str
    node: Json
    # The graph that declares its results, and what that graph's names begin with here.
    graph: Json
    scope: str
    results: list[str]

    @property
    def stem(self) -> str:
        return self.op.split(".")[-2] if "." in self.op else ""

    @property
    def in_place(self) -> bool:
        return self.stem.endswith("_") and not self.stem.endswith("__")

    @property
    def first(self) -> str:
        return self.scope + name_of(self.node["inputs"][0]["arg"])


def _result_names(outputs: list[Json]) -> list[str]:
    return [name_of(x) for output in outputs for x in output.get("as_tensors", [output])]


class Calls:
    def __init__(self, importer: Importer, graph: Json) -> None:
        self._importer = importer
        self.values: dict[str, Any] = {}
        # Other names for one tensor: what a write in place returns, and a subgraph's boundary.
        self._same: dict[str, str] = {}
        self._view_of: dict[str, _Call] = {}
        self._views: defaultdict[str, list[str]] = defaultdict(list)
        # The tensors whose memory some call writes.
        self.written: set[str] = set()
        self._calls = list(self._flattened(graph, ""))

    def _own(self, name: str) -> str:
        return self._same.get(name, name)

    def _flattened(self, graph: Json, scope: str) -> Iterator[_Call]:
        for node in graph["nodes"]:
            op = node["target"].removeprefix("torch.ops.").removeprefix("_operator.")
            names = [name and scope + name for name in _result_names(node["outputs"])]
            call = _Call(op.removeprefix("torch."), node, graph, scope, names)
            given = [x["arg"] for x in node["inputs"]]
            casts = op.endswith("autocast") and given[2]["as_bool"]
            if op in _WRAPPERS and not casts:
                body, *operands = given[_WRAPPERS[op] :]
                inner, within = body["as_graph"]["graph"], f"{scope}{body['as_graph']['name']}/"
                for name, operand in zip(_result_names(inner["inputs"]), operands):
                    self._same[within + name] = self._own(scope + name_of(operand))
                yield from self._flattened(inner, within)
                for name, result in zip(names, _result_names(inner["outputs"])):
                    self._same[name] = self._own(within + result)
            elif any(names):  # An assertion has no result.
                self._note_aliases(call)
                yield call

    def _note_aliases(self, call: _Call) -> None:
        if call.in_place or call.stem == "detach":
            self._same[call.results[0]] = name = self._own(call.first)
            while name in self._view_of:
                name = self._own(self._view_of[name].first)
            if not call.stem.startswith("detach"):
                self.written.add(name)
        elif call.stem in _VIEWS:
            if any(name in self._view_of or name == self._own(call.first) for name in call.results):
                raise ValueError(f"{call.results} are defined twice")
            self._view_of |= dict.fromkeys(call.results, call)

    def read(self, name: str) -> Any:
        value = self.values[self._own(name)]
        if isinstance(value, UnsupportedError):
            raise value
        return value

    def argument(self, argument: Any, scope: str = "") -> Any:
        if isinstance(argument, list):
            return [self.argument(x, scope) for x in argument]
        if not isinstance(argument, dict):
            return argument
        if name := name_of(argument):
            return self.read(scope + name)
        ((kind, value),) = argument.items()
        if kind in ("as_none", "as_device", "as_layout", "as_memory_format"):
            return None
        if kind == "as_scalar_type":
            return self._importer.dtype(dtype_name(value))
        if kind in ("as_float", "as_floats"):  # Infinity and NaN are strings.
            return list(map(float, value)) if isinstance(value, list) else float(value)
        if kind in ("as_graph", "as_complex", "as_custom_obj"):
            raise UnsupportedError(f"an argument {kind.replace('_', ' ')}")
        return self.argument(value, scope)

    def _arguments(self, op: str, call: _Call) -> list[Any]:
        """By position, as the rule takes them. It fills in what the archive leaves to default."""
        rule = aten.find(op)
        if rule is None:
            raise UnsupportedError(call.op)
        names, arguments = argument_names(rule), list[Any]()
        for given in call.node["inputs"]:
            value, name = self.argument(given["arg"], call.scope), given["name"]
            if given["kind"] != _BY_KEYWORD:
                arguments.append(value)
            elif known := {name, f"{name}s", _KEYWORDS.get(name)}.intersection(names):
                position = names.index(str(known.pop()))
                arguments += [None] * (position + 1 - len(arguments))
                arguments[position] = value
            elif name not in _IRRELEVANT and value is not None:
                raise UnsupportedError(f"{call.op} with the argument {name}")
        return arguments

    def _forget_views(self, name: str, why: UnsupportedError) -> None:
        for view in self._views.pop(name, ()):
            self.values[view] = why
            self._forget_views(view, why)

    def _write(self, name: str, value: Any, op: str) -> None:
        """What shares the memory, and cannot be brought up to date, is an error to read."""
        stale = UnsupportedError(f"{op} on memory that is later read through another view")
        if view := self._view_of.get(name):
            base, whole = self._own(view.first), stale
            held = value, self.values[base]
            if view.op in _SCATTERS and all(isinstance(x, Tensor) for x in held):
                old, *window = self._arguments(view.op, view)
                if view.stem == "narrow":  # From a start and a length. An end of 0 is the last.
                    window[2] = window[1] + window[2] or None
                whole = self._importer.call(_SCATTERS[view.op], [old, value, *window])
            self._write(base, whole, op)
            self._views[base].append(name)
        self._forget_views(name, stale)
        self.values[name] = value

    def _declared(self, call: _Call, name: str) -> Declared:
        meta = call.graph["tensor_values"].get(name.removeprefix(call.scope))
        if meta is None:
            return None
        shape = tuple(int(size.get("as_int", UNKNOWN)) for size in meta["sizes"])
        return Meta(shape, dtype_name(meta["dtype"]))

    def _call(self, call: _Call) -> Any:
        op = call.op.replace(f"{call.stem}.", f"{call.stem[:-1]}.") if call.in_place else call.op
        arguments = self._arguments(op, call)
        if "." not in op and not all(isinstance(x, int | Symbol) for x in arguments):
            raise UnsupportedError(f"{op} on what is not an integer")
        result = self._importer.call(op, arguments)
        for name, x in zip(call.results, result if isinstance(result, list) else [result]):
            declared = self._declared(call, name)
            for dim, size in enumerate(declared.shape if declared else ()):
                if size == x.shape[dim]:
                    x.builder.know_size(x, dim, size)
        return result

    def run(self) -> None:
        for call in self._calls:
            if call.stem in ("detach", "detach_"):
                continue
            declared = [self._declared(call, name) for name in call.results]
            kinds = {kind for output in call.node["outputs"] for kind in output}
            if kinds <= {"as_sym_bool"}:  # These feed only assertions, unless one is read.
                self.values[call.results[0]] = UnsupportedError(f"{call.op}, on truth values")
                continue
            stack = call.node["metadata"].get("nn_module_stack") or ",,"
            origin = stack.rsplit(";", 1)[-1].split(",")[1] or call.results[0]
            values = self._importer.step(origin, declared, functools.partial(self._call, call))
            if call.in_place:
                self._write(self._own(call.first), values[0], call.op)
                continue
            self.values.update(zip(call.results, values))
            if call.stem in _VIEWS:
                self._views[self._own(call.first)] += call.results

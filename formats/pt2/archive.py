"""The parts of a `torch.export` archive, from its JSON and raw weights.

`torch.export.load` would unpickle its parts and evaluate its strings, so this uses no PyTorch.
"""

import functools
import json
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from texeltwin.formats.builder import FOLD_LIMIT
from texeltwin.formats.export_guards import saved_guards, unchecked_size_guards
from texeltwin.formats.importer import Importer
from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.errors import UnsupportedError, require
from texeltwin.reference.graph import Guard
from texeltwin.reference.inputs import Dim, Input, IntInput
from texeltwin.reference.op import Meta

Json = dict[str, Any]

_DTYPES = dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32"], 1))
_DTYPES |= {8: "float64", 10: "complex64", 12: "bool", 13: "bfloat16"}
_IF_TRUSTED = "If you trust the file, use texeltwin.from_torch(torch.export.load(path))"
OLD_ARCHIVE = f"its weights are pickled, as before PyTorch 2.9. {_IF_TRUSTED}"
# scale * symbol + offset, as SymPy prints it.
_LINEAR = re.compile(
    r"(?:Add\()?(?:Mul\(Integer\((\d+)\), )?Symbol\('(\w+)'[^()]*\)\)?(?:, Integer\((-?\d+)\)\))?"
)
# By an input's kind, the key of its name in the archive.
_STORED = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
}
_BY_KEYWORD = 2
_SETTINGS = ("as_device", "as_layout", "as_memory_format", "as_none", "as_scalar_type")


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


def result_names(outputs: list[Json]) -> list[str]:
    return [name_of(x) for output in outputs for x in output.get("as_tensors", [output])]


class Call(NamedTuple):
    """One node of an archive's graph. Its arguments are still JSON."""

    # Such as aten.add.Tensor, or add for Python's own.
    op: str
    args: list[Json]
    kwargs: dict[str, Json]
    results: list[str]
    # The path of the module that made it.
    origin: str


def calls_of(graph: Json) -> Iterator[Call]:
    for node in graph["nodes"]:
        op = re.sub(r"^(torch\.ops|torch|_operator|math|builtins)\.", "", node["target"])
        args = [x["arg"] for x in node["inputs"] if x["kind"] != _BY_KEYWORD]
        kwargs = {x["name"]: x["arg"] for x in node["inputs"] if x["kind"] == _BY_KEYWORD}
        innermost = (node["metadata"].get("nn_module_stack") or ",,").rsplit(";", 1)[-1]
        if op != "aten._assert_tensor_metadata.default":
            yield Call(op, args, kwargs, result_names(node["outputs"]), innermost.split(",")[1])


def argument_value(
    argument: Any, named: Callable[[str], Any], setting: Callable[[str, Any], Any]
) -> Any:
    """Decode a JSON argument. `named` looks up a value, and `setting` a dtype, device or such."""
    if isinstance(argument, list):
        return [argument_value(x, named, setting) for x in argument]
    if not isinstance(argument, dict):
        return argument
    if name := name_of(argument):
        return named(name)
    ((kind, value),) = argument.items()
    if kind in _SETTINGS:
        return setting(kind, value)
    if kind in ("as_float", "as_floats"):  # Infinity and NaN are strings.
        return list(map(float, value)) if isinstance(value, list) else float(value)
    if kind in ("as_graph", "as_complex", "as_custom_obj"):
        raise UnsupportedError(f"an argument {kind.replace('_', ' ')}")
    return argument_value(value, named, setting)


class Archive:
    """One method of an archive."""

    def __init__(self, archive: zipfile.ZipFile, root: str, method: str) -> None:
        # Tied weights share one entry.
        self.read = functools.cache(lambda name: archive.read(root + name))
        self._model = json.loads(archive.read(f"{root}models/{method}.json"))
        self._entries: dict[str, tuple[str, Json]] = {}
        for folder in ("weights", "constants"):
            index = f"{root}data/{folder}/{method}_{folder}_config.json"
            require(index in archive.namelist(), OLD_ARCHIVE)
            for path, entry in json.loads(archive.read(index))["config"].items():
                require(
                    not entry["use_pickle"],
                    f"{path} is pickled, which could run code. {_IF_TRUSTED}",
                )
                self._entries[path] = f"data/{folder}/{entry['path_name']}", entry["tensor_meta"]
        module = self._model["graph_module"]
        self.graph: Json = module["graph"]
        self._outputs = [next(iter(x.items())) for x in module["signature"]["output_specs"]]
        # By a buffer's path, the name of its next value.
        self.updates: dict[str, str] = {
            spec[key]: spec["arg"]["name"]
            for _, spec in self._outputs
            for key in _STORED.values()
            if key in spec
        }
        # By placeholder: what the caller passes, each argument's name, and each weight's path.
        self.inputs: dict[str, Input | IntInput] = {}
        self._names: dict[str, str] = {}
        self.stored: dict[str, str] = {}
        self._read_signature(module)

    def _read_signature(self, module: Json) -> None:
        # Export writes names in lower case.
        spelled = (module["module_call_graph"][0]["signature"] or {}).get("forward_arg_names")
        spellings = {name.lower(): name for name in spelled or ()}
        for kind, spec in (next(iter(x.items())) for x in module["signature"]["input_specs"]):
            if kind in _STORED:
                self.stored[spec["arg"]["name"]] = spec[_STORED[kind]]
            elif kind not in ("user_input", "constant_input"):
                raise UnsupportedError(f"an input that is a {kind} is not supported")
            elif kind == "user_input" and (name := name_of(spec["arg"])):
                self._names[name] = spellings.get(name, name)
                self.inputs[name] = self._input(name)
            else:
                self._names[name := spec.get("name", f"fixed_{len(self._names)}")] = name

    def _input(self, name: str) -> Input | IntInput:
        if meta := self.graph["tensor_values"].get(name):
            dims = tuple(map(self._dim, meta["sizes"]))
            return Input(self._names[name], dtype_name(meta["dtype"]), dims)
        dim = self._dim(self.graph["sym_int_values"][name])
        low, high = (dim, dim) if isinstance(dim, int) else (dim.low, dim.high)
        return IntInput(self._names[name], low, high)

    def _dim(self, size: Json) -> int | Dim:
        """An input's size or range of sizes. With no maximum, the example is the largest."""
        if "as_int" in size:
            return upper_size(size)
        text = size["as_expr"]["expr_str"]
        if re.fullmatch(r"Integer\(\d+\)", text):
            return upper_size(size)
        if not (match := _LINEAR.fullmatch(text)):
            raise UnsupportedError(f"an input's size of {text} is not scale * dim + offset")
        scale, symbol, offset = int(match[1] or 1), match[2], int(match[3] or 0)
        limits = self._model["range_constraints"].get(symbol, {})
        low, high = limits.get("min_val") or 0, limits.get("max_val")
        # Export reports a minimum of 2 for a dim that has none. A guard says why 1 is refused.
        low = 1 if low == 2 and high is None else int(low)
        largest = upper_size(size) if high is None else int(high) * scale + offset
        return Dim(low * scale + offset, largest, symbol, scale, offset)

    def guards(self) -> list[Guard]:
        ranges = self._model["range_constraints"]
        if not ranges:
            return []
        declared = {symbol for symbol, limits in ranges.items() if (limits["min_val"] or 0) < 2}
        return [
            *saved_guards(self._model["guards_code"], self._names),
            *unchecked_size_guards(list(self.inputs.values()), declared),
        ]

    def returned(self, results: list[Any]) -> list[Any]:
        """Pick the outputs from the graph's results, then the new values of written arguments."""
        kinds = [kind for kind, _ in self._outputs]
        wanted = ("user_output", "user_input_mutation")
        return [x for own in wanted for kind, x in zip(kinds, results) if kind == own]

    def locate(self, path: str) -> tuple[str, str, Shape, Shape, int]:
        """A weight's zip entry, dtype, shape, strides and offset. Tied weights share an entry."""
        entry, meta = self._entries[path]
        shape, strides = (tuple(map(upper_size, meta[key])) for key in ("sizes", "strides"))
        return entry, dtype_name(meta["dtype"]), shape, strides, upper_size(meta["storage_offset"])

    def array(self, importer: Importer, path: str) -> Array:
        entry, dtype, shape, strides, start = self.locate(path)
        zeros = importer.zeros(Meta(shape, dtype))
        if not zeros.size:
            return zeros
        require(min(start, *strides, 0) == 0, f"{path} has a negative stride or offset")
        count = start + sum((size - 1) * stride for size, stride in zip(shape, strides)) + 1
        require(zeros.size <= max(count, FOLD_LIMIT), f"{path} is far larger than its data")
        data = self.read(entry)
        importer.charge(max(zeros.size - count, 0) * zeros.itemsize, data)
        flat = importer.array(data, Meta((count,), dtype))[start:]
        steps = [stride * flat.strides[0] for stride in strides]
        return np.lib.stride_tricks.as_strided(flat, shape, steps, writeable=False)

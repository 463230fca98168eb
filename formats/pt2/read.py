"""Reads a `torch.export` archive from its JSON and raw weights.

`torch.export.load` would unpickle its parts and evaluate its strings, so this uses no PyTorch.
"""

import functools
import json
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from texeltwin.formats.builder import FOLD_LIMIT, Tensor
from texeltwin.formats.importer import Importer, choose_method, imported
from texeltwin.formats.pt2.calls import Calls, Json, dtype_name, name_of, upper_size
from texeltwin.formats.unpacking import check_zip
from texeltwin.reference.dtypes import Array
from texeltwin.reference.errors import Error, UnsupportedError, require
from texeltwin.reference.graph import Graph
from texeltwin.reference.inputs import Dim
from texeltwin.reference.op import Meta

# PyTorch stores entries as they are, so only a hostile archive grows much as it is unpacked.
_MAX_GROWTH = 20
_IF_TRUSTED = "If you trust the file, use texeltwin.from_torch(torch.export.load(path))"
_OLD_ARCHIVE = f"its weights are pickled, as before PyTorch 2.9. {_IF_TRUSTED}"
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


class _Program:
    def __init__(self, archive: zipfile.ZipFile, root: str, method: str) -> None:
        self._archive, self._root = archive, root
        self._model = self._json(f"models/{method}.json")
        self._stored: dict[str, tuple[str, Json]] = {}
        for folder in ("weights", "constants"):
            index = f"data/{folder}/{method}_{folder}_config.json"
            if root + index not in archive.namelist():
                raise Error(_OLD_ARCHIVE)
            self._stored |= {name: (folder, x) for name, x in self._json(index)["config"].items()}
        # Tied weights share one entry.
        self._bytes = functools.cache(lambda name: archive.read(root + name))

    def _json(self, name: str) -> Any:
        return json.loads(self._archive.read(self._root + name))

    def _array(self, importer: Importer, name: str) -> Array:
        folder, entry = self._stored[name]
        if entry["use_pickle"]:
            raise Error(f"{name} is pickled, which could run code. {_IF_TRUSTED}")
        meta, data = entry["tensor_meta"], self._bytes(f"data/{folder}/{entry['path_name']}")
        shape, strides = (tuple(map(upper_size, meta[key])) for key in ("sizes", "strides"))
        dtype, offset = dtype_name(meta["dtype"]), meta["storage_offset"]
        zeros = importer.zeros(Meta(shape, dtype))
        if not zeros.size:
            return zeros
        start = upper_size(offset)
        require(min(start, *strides, 0) == 0, f"{name} has a negative stride or offset")
        count = start + sum((size - 1) * stride for size, stride in zip(shape, strides)) + 1
        require(zeros.size <= max(count, FOLD_LIMIT), f"{name} is far larger than its data")
        importer.charge(max(zeros.size - count, 0) * zeros.itemsize, data)
        flat = importer.array(data, Meta((count,), dtype))[start:]
        steps = [stride * flat.strides[0] for stride in strides]
        return np.lib.stride_tricks.as_strided(flat, shape, steps, writeable=False)

    def _dim(self, size: Json) -> int | Dim:
        """With no maximum, the example is the largest."""
        if "as_int" in size:
            return upper_size(size)
        text = size["as_expr"]["expr_str"]
        if not (match := _LINEAR.fullmatch(text)):
            raise UnsupportedError(f"an input's size of {text} is not scale * dim + offset")
        scale, symbol, offset = int(match[1] or 1), match[2], int(match[3] or 0)
        limits = self._model["range_constraints"].get(symbol, {})
        low, high = limits.get("min_val") or 0, limits.get("max_val")
        # Export traces as if no size were 0 or 1, and reports that as a minimum of 2.
        low = 1 if low == 2 and high is None else int(low)
        largest = upper_size(size) if high is None else int(high) * scale + offset
        return Dim(low * scale + offset, largest, symbol, scale, offset)

    def _input(self, importer: Importer, graph: Json, argument: Json, name: str) -> Any:
        if "as_tensor" in argument:
            meta = graph["tensor_values"][name_of(argument)]
            dims = tuple(map(self._dim, meta["sizes"]))
            return importer.input(name, dtype_name(meta["dtype"]), dims)
        dim = self._dim(graph["sym_int_values"][name_of(argument)])
        return importer.builder.int_input(name, dim)

    def run(self, importer: Importer) -> list[Any]:
        module, b = self._model["graph_module"], importer.builder
        graph, signature = module["graph"], module["signature"]
        calls = Calls(importer, graph)
        outputs = [next(iter(spec.items())) for spec in signature["output_specs"]]
        updates = {x[key]: x["arg"] for _, x in outputs for key in _STORED.values() if key in x}
        # Export writes names in lower case.
        spelled = (module["module_call_graph"][0]["signature"] or {}).get("forward_arg_names")
        spellings = {name.lower(): name for name in spelled or ()}
        states: dict[Tensor, str] = {}
        mutated = []
        for kind, spec in (next(iter(spec.items())) for spec in signature["input_specs"]):
            if kind == "user_input" and (name := name_of(spec["arg"])):
                value = self._input(importer, graph, spec["arg"], spellings.get(name, name))
                mutated += [name] * (name in calls.written)
            elif kind in _STORED:
                name, path = spec["arg"]["name"], spec[_STORED[kind]]
                if path in updates or name in calls.written:
                    value = b.state(self._array(importer, path), path)
                    states[value] = updates[path]["name"] if path in updates else name
                else:
                    value = b.constant(self._array(importer, path), path)
            else:
                if kind not in ("user_input", "constant_input"):
                    importer.lacks(f"an input that is a {kind}")
                continue
            calls.values[name] = value
        calls.run()
        for state, name in states.items():
            b.update(state, calls.read(name))
        mutated += [x["arg"]["name"] for kind, x in outputs if kind == "user_input_mutation"]
        results = [calls.argument(x["arg"]) for kind, x in outputs if kind == "user_output"]
        return [*results, *map(calls.read, mutated)]


def read_archive(path: Path, method: str | None) -> Graph:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        models = [m for name in names if (m := re.fullmatch(r"(.*)models/([^/]+)\.json", name))]
        if any(name.endswith("serialized_exported_program.json") for name in names):
            raise Error(_OLD_ARCHIVE)
        require(models, "it is a zip file, but not from torch.export.save and not a saved case")
        check_zip(archive, path.stat().st_size, _MAX_GROWTH)
        root = models[0][1]
        if f"{root}byteorder" in names:
            require(archive.read(f"{root}byteorder") == b"little", "it is not little-endian")
        program = _Program(archive, root, choose_method([m[2] for m in models], method, "model"))
        try:
            return imported(program.run)
        except UnsupportedError as error:
            advice = "Saving program.run_decompositions() rewrites most ops as simpler ones."
            raise UnsupportedError(f"{error}\n{advice}") from None

"""A case, and its file: a zip of `case.json` and `.npy` arrays, with no pickle (docs/cases.md)."""

import io
import json
import math
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from texeltwin.formats.executorch.program import read_program
from texeltwin.formats.unpacking import DEFLATE_GROWTH, check_growth, check_zip, read_npy
from texeltwin.reference.dtypes import Array
from texeltwin.reference.errors import MALFORMED, Error, require
from texeltwin.reference.graph import Graph, Guard, Node, Placement, State, Sym
from texeltwin.reference.inputs import Dim, Input, IntInput, as_arguments
from texeltwin.reference.layout import Layout
from texeltwin.reference.protocol import Arguments, Options
from texeltwin.reference.strides import Arrangement, arranged, arrangement

# The format versions. The second holds an ExecuTorch program in place of its graph.
_WITH_GRAPH, _WITH_PROGRAM = 1, 2
SUFFIX = ".case"
MAX_BYTES = 8 << 30
MAX_JSON_BYTES = 256 << 20
_INDEX = "case.json"


@dataclass(frozen=True, eq=False)
class Case:
    """A graph, how to build it, and what to do with that one build."""

    graph: Graph
    options: Options
    # The arguments of each run, or None to reset the state.
    steps: tuple[Arguments | None, ...]
    # What was found, for the reader. Replaying does not use it.
    note: Mapping[str, Any] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickling an array would lose how it lies in memory."""
        ways = [[arrangement(x) for x in step or ()] for step in self.steps]
        return _rearranged, (self.graph, self.options, self.steps, self.note, ways)


def _rearranged(graph: Graph, options: Options, steps: Any, note: Any, ways: Any) -> Case:
    steps = (
        step and [arranged(x, how) if how else x for x, how in zip(step, own)]
        for step, own in zip(steps, ways)
    )
    return Case(graph, options, tuple(steps), note)


def _plain(value: Any) -> Any:
    """An operand or attribute as JSON, which has no Sym, NaN or infinity."""
    if isinstance(value, tuple):
        return [_plain(x) for x in value]
    if isinstance(value, Sym):
        return {"sym": value.name}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value


def _rich(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_rich, value))
    if isinstance(value, dict):
        return Sym(value["sym"]) if "sym" in value else float(value["float"])
    return value


def _plain_graph(graph: Graph, stored: Callable[[Array], str]) -> dict[str, Any]:
    return {
        "inputs": [asdict(x) for x in graph.inputs],
        "constants": {name: stored(array) for name, array in graph.constants.items()},
        "states": [
            {"name": s.name, "start": stored(s.start), "next": s.next} for s in graph.states
        ],
        "nodes": [
            {
                "op": node.op,
                "inputs": _plain(node.inputs),
                "output": node.output,
                "attrs": {name: _plain(x) for name, x in node.attrs.items()},
                "origin": node.origin,
                **({"fp32": True} if node.fp32 else {}),
            }
            for node in graph.nodes
        ],
        "outputs": graph.outputs,
        "placements": {name: asdict(x) for name, x in graph.placements.items()},
        **({"guards": [asdict(x) for x in graph.guards]} if graph.guards else {}),
    }


def dumps(case: Case) -> bytes:
    """The same case always gives the same bytes."""
    file, graph = io.BytesIO(), case.graph
    with zipfile.ZipFile(file, "w") as archive:

        def add(name: str, data: bytes) -> str:
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, 1)
            return name

        def stored(array: Array) -> str:
            data = io.BytesIO()
            np.save(data, array, allow_pickle=False)
            return add(f"{len(archive.filelist)}.npy", data.getvalue())

        def argument(x: Array | int) -> Any:
            if isinstance(x, int):
                return x
            name = stored(x)
            if how := arrangement(x):
                arrangements[name] = how._asdict()
            return name

        arrangements: dict[str, Any] = {}
        if program := graph.file:
            index: dict[str, Any] = {"texeltwin_case": _WITH_PROGRAM, "note": case.note}
            index |= {"program": add("program.pte", program.data), "method": program.method}
            index |= {"weights": add("weights.ptd", program.weights)} if program.weights else {}
        else:
            index = {
                "texeltwin_case": _WITH_GRAPH,
                "note": case.note,
                **_plain_graph(graph, stored),
            }
        index["options"] = asdict(case.options)
        index["steps"] = [step and [argument(x) for x in step] for step in case.steps]
        index |= {"arrangements": arrangements} if arrangements else {}
        add(_INDEX, json.dumps(index, indent=1).encode())
    return file.getvalue()


def _input(x: dict[str, Any]) -> Input | IntInput:
    if "dims" not in x:
        return IntInput(**x)
    return Input(
        x["name"], x["dtype"], tuple(Dim(**d) if isinstance(d, dict) else d for d in x["dims"])
    )


def _placement(x: dict[str, Any]) -> Placement:
    place = Placement(x["storage"], x["packed_dim"], tuple(x["axis_map"]))
    Layout((), place.packed_dim or 0, place.storage or "buffer", place.axis_map)  # Validates it.
    return place


def _require_within_limit(asked: int) -> None:
    require(asked <= MAX_BYTES, f"it needs {asked} bytes, and the limit is {MAX_BYTES >> 30} GiB")


def _check_entries(archive: zipfile.ZipFile, index: dict[str, Any], held: int) -> None:
    """An entry counts each time that it is named, since each becomes an array of its own."""
    arguments = (x for step in index["steps"] for x in step or () if not isinstance(x, int))
    names = [*index.get("constants", {}).values(), *(x["start"] for x in index.get("states", ()))]
    names += [*arguments, *(index[key] for key in ("program", "weights") if key in index)]
    asked = sum(archive.getinfo(name).file_size for name in names)
    _require_within_limit(asked)
    check_growth(asked, held, DEFLATE_GROWTH)


def _peak_bytes(graph: Graph) -> int:
    """The most that the inputs and the nodes' results take at once, with each view as a copy."""

    def size(name: str) -> int:
        meta = graph.bounds[name]
        stored = isinstance(meta, int) or name in graph.constants
        return 0 if stored else math.prod(meta.shape) * np.dtype(meta.dtype).itemsize

    peak = live = sum(size(x.name) for x in graph.inputs)
    for node, dying in zip(graph.nodes, graph.last_uses):
        live += size(node.output)
        peak, live = max(peak, live), live - sum(map(size, dying))
    return peak


def _rich_graph(index: dict[str, Any], array: Callable[[str], Array]) -> Graph:
    return Graph(
        inputs=tuple(map(_input, index["inputs"])),
        nodes=tuple(
            Node(
                x["op"],
                _rich(x["inputs"]),
                x["output"],
                {k: _rich(v) for k, v in x["attrs"].items()},
                x["origin"],
                x.get("fp32", False),
            )
            for x in index["nodes"]
        ),
        outputs=tuple(index["outputs"]),
        constants={name: array(entry) for name, entry in index["constants"].items()},
        states=tuple(State(x["name"], array(x["start"]), x["next"]) for x in index["states"]),
        placements={name: _placement(x) for name, x in index["placements"].items()},
        guards=tuple(Guard(**x) for x in index.get("guards", ())),
    )


def _read(archive: zipfile.ZipFile, held: int) -> Case:
    check_zip(archive, held)
    json_bytes = archive.getinfo(_INDEX).file_size
    require(json_bytes <= MAX_JSON_BYTES, f"it has over {MAX_JSON_BYTES >> 20} MiB of JSON")
    index = json.loads(archive.read(_INDEX))
    if index["texeltwin_case"] not in (_WITH_GRAPH, _WITH_PROGRAM):
        raise Error(
            f"it has format version {index['texeltwin_case']}: upgrade texeltwin to read it"
        )
    _check_entries(archive, index, held)

    def array(name: str) -> Array:
        # Read whole, since only that checks the entry's CRC.
        loaded = read_npy(archive.read(name))
        loaded = loaded.astype(loaded.dtype.newbyteorder("="), copy=False)
        how = index.get("arrangements", {}).get(name)
        return arranged(loaded, Arrangement(**how)) if how else loaded

    if index["texeltwin_case"] == _WITH_PROGRAM:
        weights = archive.read(index["weights"]) if "weights" in index else b""
        graph = read_program(archive.read(index["program"]), index["method"], weights)
    else:
        graph = _rich_graph(index, array)
    _require_within_limit(_peak_bytes(graph))
    steps = [
        step and [x if isinstance(x, int) else array(x) for x in step] for step in index["steps"]
    ]
    for step in steps:
        if step is not None:
            graph.infer(as_arguments(graph.inputs, step))
    options = Options(**index["options"] | {"specialized": _rich(index["options"]["specialized"])})
    return Case(graph, options, tuple(steps), index["note"])


def is_case(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return _INDEX in archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False


def load_case(source: Path | bytes) -> Case:
    name = source if isinstance(source, Path) else "the case"
    try:
        with zipfile.ZipFile(source if isinstance(source, Path) else io.BytesIO(source)) as archive:
            held = source.stat().st_size if isinstance(source, Path) else len(source)
            return _read(archive, held)
    except (Error, OSError) as error:
        raise Error(f"cannot read {name}: {error}") from None
    except (zipfile.BadZipFile, zlib.error, *MALFORMED) as error:
        raise Error(f"{name} is damaged, or is not a saved case: {error!r}") from None

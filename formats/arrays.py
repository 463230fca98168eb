"""A model's inputs, from the files that people save them in."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from texeltwin.formats.importer import bounded
from texeltwin.formats.unpacking import DEFLATE_GROWTH, check_growth, check_zip, read_npy
from texeltwin.reference.dtypes import FLOATS, Array, narrow
from texeltwin.reference.errors import Error, require
from texeltwin.reference.graph import Graph
from texeltwin.reference.inputs import Input, IntInput, as_arguments, check_sizes
from texeltwin.reference.protocol import Arguments

Inputs = Sequence[Input | IntInput]
# An array, with its key if the file gives it one.
Entry = tuple[str | None, Any]
_RUN = re.compile(r"run(\d+)_(in\d+)")
_RUN_OUTPUT = re.compile(r"run(\d+)_(out\d+)")


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\3\4"


def _numpy(path: Path) -> Any:
    if not _is_zip(path):
        return read_npy(path.read_bytes())
    with zipfile.ZipFile(path) as archive:
        return {x.removesuffix(".npy"): read_npy(archive.read(x)) for x in archive.namelist()}


def _torch(path: Path) -> Any:
    import pickle

    import torch

    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # PyTorch's own message advises loading it unsafely.
        raise Error("it is damaged, or holds more than tensors and so could run code") from None


def _safetensors(path: Path) -> Any:
    from safetensors.torch import load_file  # NumPy has no bfloat16.

    return load_file(path)


_READERS = {
    **dict.fromkeys((".npy", ".npz"), _numpy),
    **dict.fromkeys((".pt", ".pth"), _torch),
    ".safetensors": _safetensors,
}


def _entries(held: Any, key: str | None = None) -> list[Entry]:
    if isinstance(held, Mapping):
        return [entry for name, x in held.items() for entry in _entries(x, str(name))]
    if isinstance(held, list | tuple):
        return [entry for x in held for entry in _entries(x)]
    return [] if held is None else [(key, held)]


def _read(path: Path) -> list[Entry]:
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise Error(f"cannot read {path}: inputs must be in one of {', '.join(_READERS)}")
    try:
        held = path.stat().st_size
        if _is_zip(path):
            with zipfile.ZipFile(path) as archive:
                check_zip(archive, held)
        entries = _entries(reader(path))
        # PyTorch stores an expanded tensor, or many views of one, in next to no space.
        check_growth(sum(getattr(x, "nbytes", 0) for _, x in entries), held, DEFLATE_GROWTH)
        return entries
    except Exception as error:  # Each library has its own errors for a damaged file.
        raise Error(f"cannot read {path}: {error}") from None


def as_array(value: Any) -> Array:
    if hasattr(value, "detach"):  # A PyTorch tensor, without importing PyTorch.
        value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)
    return np.asarray(value)


def _converted(x: Input | IntInput, value: Any) -> Any:
    if isinstance(x, IntInput):
        return value
    try:
        array = as_array(value)
    except (TypeError, RuntimeError) as error:
        raise Error(f"input {x.name!r} is not a plain tensor: {error}") from None
    require(array.dtype.kind in "biuf", f"input {x.name!r} must be {x.dtype}, not {array.dtype}")
    result = np.asarray(narrow(array, x.dtype), order="C")
    rounds = x.dtype in FLOATS and array.dtype.kind == "f"
    changed = np.isfinite(result) != np.isfinite(array) if rounds else result != array
    if changed.any():
        raise Error(f"input {x.name!r} must be {x.dtype}, which cannot hold {array[changed][0]}")
    return result


def converted(inputs: Inputs, given: Sequence[Any]) -> Arguments:
    """In the inputs' dtypes. A float may round, but no other change of value is allowed."""
    arguments = as_arguments(inputs, [*map(_converted, inputs, given), *given[len(inputs) :]])
    check_sizes(inputs, [x if isinstance(x, int) else x.shape for x in arguments])
    return arguments


def _suits(x: Input | IntInput, value: Any) -> bool:
    try:
        converted([x], [value])
    except Error:
        return False
    return isinstance(x, IntInput) or (x.dtype in FLOATS) == (as_array(value).dtype.kind == "f")


def _ordered(inputs: Inputs, entries: Sequence[Entry], what: str = "inputs") -> list[Any]:
    """By name, by position, or by shape and dtype where only one order is possible."""
    named, names = dict(entries), [x.name for x in inputs]
    keys = [key for key, _ in entries]
    if all(keys.count(name) == 1 for name in names):
        return [named[name] for name in names]
    if len(entries) == 1 == len(inputs) or not any(keys):
        return [value for _, value in entries]
    if len(entries) == len(inputs) == len(named):
        numbered = [m for key in keys if (m := re.fullmatch(r"(\D*)(\d+)", key or ""))]
        if len(numbered) == len(keys) and len({m[1] for m in numbered}) == 1:
            return [named[m[0]] for m in sorted(numbered, key=lambda m: int(m[2]))]
        suiting = [[key for key in keys if _suits(x, named[key])] for x in inputs]
        if all(len(x) == 1 for x in suiting) and len({x[0] for x in suiting}) == len(inputs):
            return [named[x[0]] for x in suiting]
    raise Error(
        f"cannot tell which of the keys {keys} are the {what} {names}: "
        "use those names, or arr_0, arr_1 and so on"
    )


def load_outputs(path: Path, graph: Graph) -> list[list[Array]]:
    """The outputs that each run should give. Keys such as run0_out0 give several runs."""
    entries, runs = _read(path), dict[int, list[Entry]]()
    for key, value in entries:
        if match := _RUN_OUTPUT.fullmatch(key or ""):
            runs.setdefault(int(match[1]), []).append((match[2], value))
    # One file may hold the inputs too.
    named = [(key, x) for key, x in entries if re.fullmatch(r"out(put)?_?\d*", key or "")]
    metas = (graph.bounds[name] for name in graph.outputs)
    wanted = [Input(f"output{i}", x.dtype, bounded(x.shape)) for i, x in enumerate(metas)]
    groups = [runs[number] for number in sorted(runs)] or [named or entries]
    try:
        return [list(map(as_array, _ordered(wanted, group, "outputs"))) for group in groups]
    except (Error, TypeError, RuntimeError) as error:
        raise Error(f"{path}: {error}") from None


def load_inputs(paths: Sequence[Path], inputs: Inputs) -> list[Arguments]:
    """The arguments of each run. Keys such as run0_in0 give several, and anything else one."""
    entries = [entry for path in paths for entry in _read(path)]
    if len(entries) == len(paths) > 1 and not any(
        key == x.name or _RUN.fullmatch(key or "") for key, _ in entries for x in inputs
    ):  # One file to each input, whose order says more than a key such as arr_0 does.
        entries = [(None, value) for _, value in entries]
    runs: dict[int, list[Entry]] = {}
    for key, value in entries:
        if match := _RUN.fullmatch(key or ""):
            runs.setdefault(int(match[1]), []).append((match[2], value))
    groups = [runs[number] for number in sorted(runs)] or [entries]
    return [converted(inputs, _ordered(inputs, group)) for group in groups]

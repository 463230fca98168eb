"""Checks what the user typed, and turns it into settings, files, models and layouts."""

import difflib
import os
import re
import secrets
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import typer

from texeltwin.formats.case import SUFFIX
from texeltwin.fuzz.gate.pyproject import find_settings
from texeltwin.fuzz.generate.tiers import DATA, SIZES
from texeltwin.fuzz.settings import Settings
from texeltwin.reference import Graph, Options
from texeltwin.reference.dtypes import Array
from texeltwin.reference.errors import Error, require
from texeltwin.reference.layout import PACKED_DIMS, STORAGES
from texeltwin.reference.ops import OPS
from texeltwin.reference.protocol import Arguments

_DEFAULT_SECONDS = 60.0
# Names that people know these ops by.
_ALIASES = {
    **dict.fromkeys(
        ("conv", "conv1d", "conv2d", "conv_transpose2d", "conv_with_clamp"), "convolution"
    ),
    **dict.fromkeys(("mm", "bmm", "addmm", "linear"), "matmul"),
    **dict.fromkeys(("sdpa", "scaled_dot_product_attention"), "attention"),
    **dict.fromkeys(("hardtanh", "relu6"), "clamp"),
    **dict.fromkeys(("embedding", "index"), "index_select"),
    **dict.fromkeys(("batch_norm_legit_no_training", "batch_norm_legit"), "batch_norm"),
    "group_norm": "layer_norm",
    "view": "reshape",
    "transpose": "permute",
    "pad": "constant_pad_nd",
    "to": "cast",
    "max_pool2d_with_indices": "max_pool2d_indices",
}


def typed_settings(context: typer.Context) -> Settings:
    """The project's settings, overridden by each option of the same name that the user typed."""
    sources = {name: context.get_parameter_source(name) for name in vars(Settings())}
    typed = {k: context.params[k] for k, x in sources.items() if x and x.name == "COMMANDLINE"}
    typed |= {name: Path(typed[name]) for name in typed.keys() & {"shaders", "out"}}
    typed |= {"library": tuple(map(Path, typed["library"]))} if "library" in typed else {}
    if "seconds" in typed or "examples" in typed:  # Either replaces both of the project's.
        typed = {"seconds": None, "examples": None} | typed
    project = find_settings()
    settings = project.overridden(**typed)
    for name in project.target.options:
        if name not in settings.target.options and name not in typed:
            note = f"the project's `{name}` is for {project.backend}, and is not used"
            print(f"warning: {note}", file=sys.stderr)
    return settings


def parse_ops(text: str) -> tuple[str, ...]:
    """Op names from a list. ATen's spellings work too: `aten.add.Tensor`, `aten::_softmax`."""
    wanted = set()
    for word in re.findall(r"[^\s,;]+", text) or [text]:
        name = re.sub(
            r"^(torch\.ops\.)?((aten|et_vk)(\.|::))?_?(native_)?|(_copy)?(\..*)?$", "", word.lower()
        )
        name = _ALIASES.get(name, name)
        if name not in OPS:
            close = difflib.get_close_matches(name, OPS)
            hint = f"Did you mean {' or '.join(close)}? " if close else ""
            raise Error(f"unknown op {word!r}. {hint}`texeltwin ops` lists them all")
        wanted.add(name)
    return tuple(op for op in OPS if op in wanted)


def _parse_shard(text: str, settings: Settings) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*(?:/|of)\s*(\d+)\s*", text)
    if not (match and 1 <= int(match[1]) <= int(match[2])):
        raise Error(f"--shard must be I/N, with I from 1 to N, not {text!r}")
    require(settings.seed is not None, "--shard needs a --seed, the same for every shard")
    count = int(match[2])
    require(count <= (settings.examples or count), "there are more shards than --examples")
    return int(match[1]), count


def for_campaign(settings: Settings, ops: str | None, shard: str | None) -> Settings:
    """The settings, checked, and with what the user left open filled in."""
    seconds, examples, sizes = settings.seconds, settings.examples, settings.sizes.strip().lower()
    names = settings.ops if ops is None else (ops,)
    require(seconds is None or seconds > 0, "--seconds must be above 0")
    require(sizes in SIZES, f"--sizes must be one of {', '.join(SIZES)}")
    return replace(
        settings,
        seed=secrets.randbelow(2**31) if settings.seed is None else settings.seed,
        seconds=_DEFAULT_SECONDS if seconds is None and examples is None else seconds,
        ops=parse_ops(",".join(names)) if names else tuple(OPS),
        sizes=sizes,
        data=one_of(DATA, settings.data, "--data"),
        shard=settings.shard if shard is None else _parse_shard(shard, settings),
    )


def gateways(workers: int | str, tx: list[str]) -> list[str]:
    """A gateway for each worker. A single worker on this host needs none."""
    count = str(os.cpu_count() or 1) if workers == "auto" else str(workers)
    require(count.isdecimal() and (int(count) or tx), "-n must be a count, or auto")
    if int(count) == 1 and not tx:
        return []
    from texeltwin.fuzz.campaign.xdist_controller import parse_gateways

    return ["popen"] * int(count) + parse_gateways(tx)


def case_files(paths: list[Path]) -> list[Path]:
    require(paths, "name some cases or folders, or list them as `cases` in [tool.texeltwin]")
    files: dict[Path, Path] = {}
    for path in paths:
        for file in sorted(path.rglob(f"*{SUFFIX}")) if path.is_dir() else [path]:
            files.setdefault(file.resolve(), file)
    require(files, f"no {SUFFIX} files in {', '.join(map(str, paths))}")
    return list(files.values())


def parse_integers(text: str) -> tuple[int, ...]:
    """Parse `2,5,3,3`, `2x5x3x3`, `[2, 5, 3, 3]`, `(3,)` or `torch.Size([2, 5, 3, 3])`."""
    inner = text.strip().removeprefix("torch.Size").strip("()[]{}, ")
    words = re.split(r"\s*[,xX×]\s*|\s+", inner) if inner else []  # noqa: RUF001
    if not all(re.fullmatch(r"-?\d{1,18}", word) for word in words):
        raise Error(f"{text!r} is not a list of whole numbers, such as 2,5,3,3")
    return tuple(map(int, words))


def require_writable(*paths: Path | None) -> None:
    """Find out before a long run, and not after it, that these files cannot be written."""
    for path in filter(None, paths):
        there = next(x for x in (path, *path.parents) if x.exists())
        require(there == path or there.is_dir(), f"cannot write {path}: {there} is not a folder")
        require(os.access(there, os.W_OK), f"cannot write {path}: {there} is read-only")


def open_model(
    model: Path, method: str | None, weights: list[Path] | None, inputs: list[Path] | None
) -> tuple[Graph, list[Arguments]]:
    from texeltwin.formats.arrays import load_inputs
    from texeltwin.formats.load import load

    with warnings.catch_warnings(record=True, action="always") as caught:
        graph = load(model, method=method, weights=weights)
    for warning in caught:
        print(f"warning: {warning.message}", file=sys.stderr)
    return graph, load_inputs(inputs, graph.inputs) if inputs else []


def open_expected(path: Path, graph: Graph) -> Graph | list[list[Array]]:
    from texeltwin.formats.arrays import load_outputs
    from texeltwin.formats.load import load

    return load(path) if path.suffix.lower() == ".pt2" else load_outputs(path, graph)


def one_of(choices: Sequence[str], text: str, option: str) -> str:
    """The choice that `text` names, also cut short or in ExecuTorch's spelling (kWidthPacked)."""
    word = re.sub(r"^(k|tensor)|packed$", "", re.sub(r"[\W_]", "", text.lower()))
    matches = [x for x in choices if x.replace("_", "").startswith(word)]
    if len(matches) != 1:
        raise Error(f"{option} must be one of {', '.join(choices)}, not {text!r}")
    return matches[0]


def layout_options(storage: str | None, packed: str | None) -> Options:
    numbered = {str(i): name for i, name in enumerate(PACKED_DIMS)}
    name = None if packed is None else one_of(PACKED_DIMS, numbered.get(packed, packed), "--packed")
    return Options(
        None if storage is None else one_of(STORAGES, storage, "--storage"),
        None if name is None else PACKED_DIMS.index(name),
    )

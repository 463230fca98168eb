"""What the commands that open a model, or choose a layout, share."""

import re
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from texeltwin.fuzz.printable import one_line

if TYPE_CHECKING:
    from texeltwin.reference import Graph, Options
    from texeltwin.reference.protocol import Arguments

ModelArgument = Annotated[
    Path, typer.Argument(help="A .pte, a .pt2, a bare delegate blob or a saved case.")
]
InputsOption = Annotated[
    list[Path] | None,
    typer.Option(
        help="A .npy, .npz, .pt or .safetensors file. Repeat it for one file to each input.  "
        "[default: generated]"
    ),
]
PrecisionOption = Annotated[
    str | None, typer.Option(help="fp32 or fp16.  [default: as the model declares]")
]
MethodOption = Annotated[str | None, typer.Option(help="Which of the program's methods.")]
WeightsOption = Annotated[
    list[Path] | None, typer.Option(help="A .ptd file.  [default: those beside the model]")
]
StorageOption = Annotated[
    str | None,
    typer.Option(help="buffer, texture_2d or texture_3d, in place of the file's tags."),
]
PackedOption = Annotated[
    str | None, typer.Option(help="width, height or channels, in place of the file's tags.")
]


def open_model(
    model: Path, method: str | None, weights: list[Path] | None, inputs: list[Path] | None
) -> "tuple[Graph, list[Arguments]]":
    from texeltwin.formats.arrays import load_inputs
    from texeltwin.formats.load import load

    with warnings.catch_warnings(record=True, action="always") as caught:
        graph = load(model, method=method, weights=weights)
    for warning in caught:
        print(f"warning: {warning.message}", file=sys.stderr)
    return graph, load_inputs(inputs, graph.inputs) if inputs else []


def one_of(choices: Sequence[str], text: str, option: str) -> str:
    """Also cut short, or as ExecuTorch spells it: `kWidthPacked`, `TENSOR_WIDTH_PACKED`."""
    from texeltwin.reference import Error

    word = re.sub(r"^(k|tensor)|packed$", "", re.sub(r"[\W_]", "", text.lower()))
    matches = [x for x in choices if x.replace("_", "").startswith(word)]
    if len(matches) != 1:
        raise Error(f"{option} must be one of {', '.join(choices)}, not {text!r}")
    return matches[0]


def layout_options(storage: str | None, packed: str | None) -> "Options":
    from texeltwin.reference import Options
    from texeltwin.reference.layout import PACKED_DIMS, STORAGES

    numbered = {str(i): name for i, name in enumerate(PACKED_DIMS)}
    name = None if packed is None else one_of(PACKED_DIMS, numbered.get(packed, packed), "--packed")
    return Options(
        None if storage is None else one_of(STORAGES, storage, "--storage"),
        None if name is None else PACKED_DIMS.index(name),
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Plain columns, which no terminal's width cuts short and which `grep` can read."""
    lines = [list(map(one_line, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip())

"""What the commands that open a model share."""

import sys
import warnings
from collections.abc import Iterable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from texeltwin.reference import Graph, Options
    from texeltwin.reference.protocol import Arguments


class Packed(StrEnum):
    WIDTH = "width"
    HEIGHT = "height"
    CHANNELS = "channels"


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
    Packed | None, typer.Option(help="The packed dim, in place of the file's tags.")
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


def layout_options(storage: str | None, packed: Packed | None) -> "Options":
    from texeltwin.reference import Options

    return Options(storage, None if packed is None else list(Packed).index(packed))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Plain columns, which no terminal's width cuts short and which `grep` can read."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip())

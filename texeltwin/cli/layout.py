import re
from pathlib import Path
from typing import Annotated

import typer

from texeltwin.cli.common import JsonOption, write_json

_BUFFER_FACTS = ("dim_order", "strides", "unsqueezed_strides")
_TEXTURE_FACTS = ("axis_map", "padded_sizes", "image_extents", "logical_limits", "hashed_layout")


def parse_integers(text: str) -> tuple[int, ...]:
    """From `2,5,3,3`, `2x5x3x3`, `[2, 5, 3, 3]`, `(3,)` or `torch.Size([2, 5, 3, 3])`."""
    from texeltwin.reference.errors import Error

    inner = text.strip().removeprefix("torch.Size").strip("()[]{}, ")
    words = re.split(r"\s*[,xX×]\s*|\s+", inner) if inner else []  # noqa: RUF001
    if not all(re.fullmatch(r"-?\d{1,18}", word) for word in words):
        raise Error(f"{text!r} is not a list of whole numbers, such as 2,5,3,3")
    return tuple(map(int, words))


def _packed_dim(text: str) -> int:
    from texeltwin.reference.errors import Error
    from texeltwin.reference.layout import PACKED_DIMS

    word = re.sub(r"^tensor_|[-_ ]?packed$", "", text.lower())
    for number, name in enumerate(PACKED_DIMS):
        if word == str(number) or (word and name.startswith(word)):
            return number
    raise Error(f"--packed must be width, height or channels, not {text!r}")


def layout(
    shape: Annotated[list[str], typer.Argument(help="Sizes in PyTorch order, such as 2,5,3,3.")],
    packed: Annotated[str, typer.Option(help="width, height or channels.")] = "channels",
    storage: Annotated[str, typer.Option(help="texture_3d, texture_2d or buffer.")] = "texture_3d",
    axis_map: Annotated[str, typer.Option(help="In WHCN order.")] = "0,1,2,2",
    transpose: Annotated[
        list[str] | None, typer.Option(help="Two dims to swap. May be repeated.")
    ] = None,
    prepack: Annotated[
        str | None, typer.Option(help="Show a convolution weight, prepacked for this method.")
    ] = None,
    groups: Annotated[int, typer.Option(help="Of that convolution.")] = 1,
    element: Annotated[str | None, typer.Option(help="Say where this index is stored.")] = None,
    texel: Annotated[
        str | None, typer.Option(help="Say what is at this x,y,z, or at this offset.")
    ] = None,
    svg: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also draw it in this file.")
    ] = None,
    json: JsonOption = None,
) -> None:
    """Explain and draw a layout."""
    from texeltwin.cli.texel_grid import MAX_DRAWN, Grid, print_grid, svg_of
    from texeltwin.reference.errors import require
    from texeltwin.reference.files import write_atomically
    from texeltwin.reference.layout import Layout
    from texeltwin.reference.prepack import conv_packed_sizes

    sizes = parse_integers(" ".join(shape))
    if prepack:
        require(not transpose, "a prepacked weight cannot be transposed")
        stored = Layout(conv_packed_sizes(sizes, prepack, groups), 2, "texture_2d")
        grid = Grid(stored, (sizes, prepack, groups))
    else:
        stored = Layout(sizes, _packed_dim(packed), storage.lower(), parse_integers(axis_map))
        for dims in map(parse_integers, transpose or ()):
            require(len(dims) == 2, f"--transpose takes two dims, not {dims}")
            stored = stored.transpose(*dims)
        grid = Grid(stored)
    names = (
        "storage",
        "sizes",
        "packed_dim",
        *(_TEXTURE_FACTS if stored.is_texture else _BUFFER_FACTS),
        "staging_numel",
    )
    facts = {name: getattr(stored, name) for name in names}
    if element is not None:
        facts["position"] = grid.position(parse_integers(element))
    if texel is not None:
        facts["elements"] = grid.elements(parse_integers(texel))
    for name, fact in facts.items():
        note = "  (x, y, z, lane)" * (name == "position" and stored.is_texture)
        print(f"{name:20}{fact}{note}".replace("None", "padding"))
    if element is None and texel is None:
        print_grid(grid)
    if svg:
        require(stored.staging_numel <= MAX_DRAWN, f"only up to {MAX_DRAWN} elements can be drawn")
        write_atomically(svg, svg_of(grid).encode())
    write_json(json, facts)

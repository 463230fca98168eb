from pathlib import Path
from typing import Annotated, Any

import typer

from texeltwin.cli import args
from texeltwin.reports.output import write_json

_BUFFER_FACTS = ("dim_order", "strides", "unsqueezed_strides")
_TEXTURE_FACTS = ("axis_map", "padded_sizes", "image_extents", "logical_limits", "hashed_layout")


def _shown(name: str, fact: Any) -> str:
    from texeltwin.reference.layout import PACKED_DIMS

    if name == "packed_dim" and fact < len(PACKED_DIMS):
        return f"{fact} ({PACKED_DIMS[fact]})"
    if name == "hashed_layout":
        return f"{fact} ({fact:#07x})"
    if name == "position":
        return f"{fact}  {'(offset)' if len(fact) == 1 else '(x, y, z, lane)'}"
    return str(fact).replace("None", "padding")


def layout(
    shape: Annotated[list[str], typer.Argument(help="Sizes in PyTorch order, such as 2,5,3,3.")],
    packed: Annotated[
        str | None, typer.Option(help="width, height or channels.  [default: channels]")
    ] = None,
    storage: Annotated[
        str | None, typer.Option(help="texture_3d, texture_2d or buffer.  [default: texture_3d]")
    ] = None,
    axis_map: Annotated[str | None, typer.Option(help="In WHCN order.  [default: 0,1,2,2]")] = None,
    transpose: Annotated[
        list[str] | None, typer.Option(help="Two dims to swap, such as 1,3. May be repeated.")
    ] = None,
    prepack: Annotated[
        str | None,
        typer.Option(
            help="Show a convolution weight, prepacked as sliding_window, pointwise, depthwise, "
            "transposed or rows."
        ),
    ] = None,
    groups: Annotated[int, typer.Option(help="The groups of that convolution.")] = 1,
    element: Annotated[
        str | None, typer.Option(help="Say where this index, such as 1,4,2,0, is stored.")
    ] = None,
    texel: Annotated[
        str | None, typer.Option(help="Say what is at this x,y,z or x,y,z,lane, or at this offset.")
    ] = None,
    svg: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also draw it in this file.")
    ] = None,
    json: args.Json = None,
) -> None:
    """Explain and draw a layout."""
    from texeltwin.cli.parsing import layout_options, one_of, parse_integers
    from texeltwin.reference.errors import require
    from texeltwin.reference.files import write_atomically
    from texeltwin.reference.layout import Layout
    from texeltwin.reference.prepack import CONV_METHODS, conv_packed_sizes
    from texeltwin.reports.texel_grid import Grid, Weight, print_grid, svg_of

    sizes, options = parse_integers(" ".join(shape)), layout_options(storage, packed)
    facts: dict[str, Any] = {}
    if prepack:
        require(
            not (packed or storage or axis_map or transpose),
            "--prepack sets the layout: leave out --packed, --storage, --axis-map and --transpose",
        )
        weight = Weight(
            Layout(sizes, 0, "buffer"), one_of(CONV_METHODS, prepack, "--prepack"), groups
        )
        stored = Layout(conv_packed_sizes(sizes, weight.method, groups), 2, "texture_2d")
        grid, facts["weight_sizes"] = Grid(stored, weight), sizes
    else:
        require(groups == 1, "--groups needs --prepack")
        given: dict[str, Any] = {"packed_dim": options.packed_dim, "storage": options.storage}
        given["axis_map"] = None if axis_map is None else parse_integers(axis_map)
        stored = Layout(sizes, **{name: x for name, x in given.items() if x is not None})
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
    facts |= {name: getattr(stored, name) for name in names}
    if element is not None:
        facts["position"] = grid.position(parse_integers(element))
    if texel is not None:
        facts["elements"] = grid.elements(parse_integers(texel))
    if svg:
        write_atomically(svg, svg_of(grid).encode())
    write_json(json, facts)
    for name, fact in facts.items():
        print(f"{name:20}{_shown(name, fact)}")
    if element is None and texel is None:
        print_grid(grid)

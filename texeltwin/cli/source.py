from contextlib import closing
from typing import Annotated

import typer

from texeltwin.cli import args
from texeltwin.reports.terminal import print_table


def source(
    model: args.Model,
    dispatch: Annotated[
        int | None, typer.Argument(help="A dispatch's number. Without it, they are listed.")
    ] = None,
    method: args.Method = None,
    weights: args.Weights = None,
    device: args.Device = None,
    shaders: args.Shaders = None,
) -> None:
    """Print a kernel's whole GLSL, with the parameters and accessors that the host generates."""
    from texeltwin.accelerated.runtime.backend import VulkanBackend
    from texeltwin.cli.parsing import open_model
    from texeltwin.formats.case import is_case, load_case
    from texeltwin.reference.errors import require
    from texeltwin.reference.protocol import Options

    graph, _ = open_model(model, method, weights, None)
    options = load_case(model).options if is_case(model) else Options()
    with closing(VulkanBackend(device, shaders)) as backend:
        found = list(backend.compile(graph, options).sources())
    if dispatch is None:
        rows = ((str(i), name, shader) for i, (name, shader, _) in enumerate(found))
        print_table(("dispatch", "value", "shader"), rows)
    else:
        require(0 <= dispatch < len(found), f"{model} has {len(found)} dispatches, counted from 0")
        print(found[dispatch][2])

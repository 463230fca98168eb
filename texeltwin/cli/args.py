"""The options and arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Backend = Annotated[
    str,
    typer.Option(
        help="What to test: vulkan, reference, torch, executorch-vulkan, executorch-xnnpack, "
        "executorch-portable, module:object, or the name of an installed entry point."
    ),
]
Device = Annotated[
    str | None, typer.Option(help="A number from `texeltwin devices`, or part of a device's name.")
]
Shaders = Annotated[
    Path | None,
    typer.Option(
        exists=True,
        file_okay=False,
        help="A folder of files that replace the built-in shaders of the same name.",
    ),
]
Validate = Annotated[
    bool,
    typer.Option(
        "--validate/--no-validate", help="Turn the validation layer's messages into findings."
    ),
]
Runner = Annotated[
    str | None,
    typer.Option(
        metavar="COMMAND",
        help="Run ExecuTorch through this command, such as ./executor_runner, "
        "'ssh HOST ./executor_runner' or 'adb shell /data/local/tmp/executor_runner'.",
    ),
]
Library = Annotated[
    list[Path] | None,
    typer.Option(
        exists=True, dir_okay=False, help="Load this separately built delegate. It can be repeated."
    ),
]
Arithmetic = Annotated[
    str | None,
    typer.Option(help="Judge by a looser arithmetic, such as sums=fp16,tf32,winograd,gelu=1e-3."),
]
Timeout = Annotated[
    float,
    typer.Option(
        min=0.1, max=86400, help="Seconds after which a run has hung. Compiling gets ten times."
    ),
]
Json = Annotated[
    Path | None, typer.Option("--json", dir_okay=False, help="Also write the result to this file.")
]
Junit = Annotated[Path | None, typer.Option(dir_okay=False, help="Write JUnit XML here.")]
Markdown = Annotated[
    Path | None, typer.Option(dir_okay=False, help="Write a summary in Markdown here.")
]
Html = Annotated[
    Path | None, typer.Option(dir_okay=False, help="Write a self-contained report here.")
]
Out = Annotated[Path, typer.Option(file_okay=False, help="Where to save failing cases.")]
Model = Annotated[
    Path, typer.Argument(help="A .pte, a .pt2, a bare delegate blob or a saved case.")
]
Inputs = Annotated[
    list[Path] | None,
    typer.Option(
        help="A .npy, .npz, .pt or .safetensors file. Repeat it for one file to each input.  "
        "[default: generated]"
    ),
]
Precision = Annotated[
    str | None, typer.Option(help="fp32 or fp16.  [default: as the model declares]")
]
Method = Annotated[str | None, typer.Option(help="Which of the program's methods.")]
Weights = Annotated[
    list[Path] | None, typer.Option(help="A .ptd file.  [default: those beside the model]")
]
Storage = Annotated[
    str | None,
    typer.Option(help="buffer, texture_2d or texture_3d, in place of the file's tags."),
]
Packed = Annotated[
    str | None, typer.Option(help="width, height or channels, in place of the file's tags.")
]

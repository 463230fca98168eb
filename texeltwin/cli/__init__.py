"""The command line. Each command imports what it needs when it runs, so that all start quickly."""

import atexit
import gc
import sys

import typer

from texeltwin.cli import check, devices, fuzz, layout, merge, ops, profile, replay
from texeltwin.cli.common import Status

app = typer.Typer(
    help="A differential test harness for Vulkan tensor backends.\n\n"
    "Exit status: 0 clean, 1 findings, 2 bad usage or input, 3 no usable device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    fuzz.fuzz,
    replay.replay,
    merge.merge,
    check.check,
    profile.profile,
    layout.layout,
    ops.ops,
    devices.devices,
):
    app.command()(command)


def main() -> None:
    # Collecting every imported module at exit would take a fifth of a short command's time.
    atexit.register(gc.freeze)
    # A bare CI container may have an ASCII locale, and file names and reasons may be anything.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="texeltwin")
    except Exception as error:
        from texeltwin.reference.errors import DeviceError, Error

        if not isinstance(error, Error | OSError):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(Status.NO_DEVICE if isinstance(error, DeviceError) else Status.BAD_INPUT)

"""The command line. Each command imports what it needs when it runs, so that all start quickly."""

import atexit
import gc
import signal
import sys

import typer

from texeltwin.cli import accept, check, devices, fuzz, layout, merge, ops, profile, replay, source
from texeltwin.reports.output import Status
from texeltwin.reports.terminal import escape_output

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
    accept.accept,
    merge.merge,
    check.check,
    profile.profile,
    source.source,
    layout.layout,
    ops.ops,
    devices.devices,
):
    app.command()(command)


@app.callback()
def _before(context: typer.Context) -> None:
    # These call the driver in this process, and Python's own handler would wait for a hung call.
    in_process = context.invoked_subcommand in ("profile", "devices")
    if in_process and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def main() -> None:
    # Collecting every imported module at exit would take a fifth of a short command's time.
    atexit.register(gc.freeze)
    escape_output()
    try:
        app(prog_name="texeltwin")
    except Exception as error:
        from texeltwin.reference.errors import DeviceError, Error

        if not isinstance(error, Error | OSError):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(Status.NO_DEVICE if isinstance(error, DeviceError) else Status.BAD_INPUT)

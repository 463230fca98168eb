"""What a long command prints while it runs."""

import os
import sys
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from texeltwin.fuzz.printable import one_line
from texeltwin.reports.terminal import unescaped

if TYPE_CHECKING:
    from texeltwin.fuzz.campaign.results import Results

_PLAIN_LINE_SECONDS = 10.0


class Line:
    """One live line on a terminal, and a plain line now and then in a log."""

    def __init__(self, stderr: bool = False) -> None:
        self.console = Console(
            file=unescaped(sys.stderr if stderr else sys.stdout),
            highlight=False,
            markup=False,
            emoji=False,
            soft_wrap=True,
            # Some CI systems lend a terminal, and log every frame that is drawn on it.
            force_terminal=False if os.environ.get("CI") else None,
        )
        self._spinner = Spinner("dots", "starting", style="status.spinner")
        # The line shows while this is entered. Redirected output would bypass the escaping.
        self.live = Live(
            self._spinner,
            console=self.console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._due = _PLAIN_LINE_SECONDS

    def say(self, text: str) -> None:
        self.console.print(one_line(text))

    def show(self, text: str, seconds: float) -> None:
        self._spinner.update(text=Text(one_line(text)))
        if not self.console.is_interactive and seconds >= self._due:
            self.say(text)
            self._due = seconds + _PLAIN_LINE_SECONDS


class Progress(Line):
    """A campaign's live line, with a lasting line above it for each device, cause and loss."""

    _devices = _saved = _lost = 0

    def __call__(self, results: "Results") -> None:
        clock, say = f"{results.seconds:5.1f} s ", self.say
        for device in results.devices[self._devices :]:
            say(f"Fuzzing {device} with seed {results.settings.seed}")
        for cause in (cause for cause, slot in list(results.saved)[self._saved :] if not slot):
            say(f"{clock} found {cause}")
        for gateway in results.lost[self._lost :]:
            say(f"{clock} lost the worker on {gateway}")
        self._devices, self._saved = len(results.devices), len(results.saved)
        self._lost = len(results.lost)
        self.show(
            f"{clock} {results.tally.graphs} graphs, {len(results.findings)} findings",
            results.seconds,
        )

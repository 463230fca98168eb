"""What a long command prints while it runs."""

import os
from typing import TYPE_CHECKING

from rich.console import Console

if TYPE_CHECKING:
    from texeltwin.fuzz.results import Results

_PLAIN_LINE_SECONDS = 10.0


class Line:
    """One live line on a terminal, and a plain line now and then in a log."""

    def __init__(self, stderr: bool = False) -> None:
        self.console = Console(
            stderr=stderr,
            highlight=False,
            markup=False,
            emoji=False,
            soft_wrap=True,
            # Some CI systems lend a terminal, and log every frame that is drawn on it.
            force_terminal=False if os.environ.get("CI") else None,
        )
        # It shows while this context manager is open.
        self.live = self.console.status("starting")
        self._due = _PLAIN_LINE_SECONDS

    def show(self, text: str, seconds: float) -> None:
        self.live.update(text)
        if not self.console.is_interactive and seconds >= self._due:
            self.console.print(text)
            self._due = seconds + _PLAIN_LINE_SECONDS


class Progress(Line):
    """A campaign's line, below its news."""

    _devices = _findings = _lost = 0

    def __call__(self, results: "Results") -> None:
        clock, say = f"{results.seconds:5.1f} s ", self.console.print
        for device in results.devices[self._devices :]:
            say(f"Fuzzing {device} with seed {results.campaign.seed}")
        for cause in list(results.findings)[self._findings :]:
            say(clock, f"found {cause}")
        for gateway in results.lost[self._lost :]:
            say(clock, f"lost the worker on {gateway}")
        self._devices, self._findings = len(results.devices), len(results.findings)
        self._lost = len(results.lost)
        self.show(
            f"{clock} {results.tally.graphs} graphs, {self._findings} findings", results.seconds
        )

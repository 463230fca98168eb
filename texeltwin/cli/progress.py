"""What a campaign prints while it runs."""

import os
from contextlib import AbstractContextManager

from rich.console import Console

from texeltwin.fuzz.results import Results

_PLAIN_LINE_SECONDS = 10.0


class Progress:
    """One live line on a terminal, and a plain line now and then in a log."""

    def __init__(self) -> None:
        self._console = Console(
            highlight=False,
            markup=False,
            emoji=False,
            soft_wrap=True,
            # Some CI systems lend a terminal, and log every frame that is drawn on it.
            force_terminal=False if os.environ.get("CI") else None,
        )
        self._status = self._console.status("starting")
        self._devices = self._findings = self._lost = 0
        self._next_line = _PLAIN_LINE_SECONDS

    def live(self) -> AbstractContextManager[object]:
        return self._status

    def __call__(self, results: Results) -> None:
        clock, say = f"{results.seconds:5.1f} s ", self._console.print
        for device in results.devices[self._devices :]:
            say(f"Fuzzing {device} with seed {results.campaign.seed}")
        for cause in list(results.findings)[self._findings :]:
            say(clock, f"found {cause}")
        for gateway in results.lost[self._lost :]:
            say(clock, f"lost the worker on {gateway}")
        self._devices, self._findings = len(results.devices), len(results.findings)
        self._lost = len(results.lost)
        line = f"{clock} {results.tally.graphs} graphs, {self._findings} findings"
        self._status.update(line)
        if not self._console.is_interactive and results.seconds >= self._next_line:
            say(line)
            self._next_line = results.seconds + _PLAIN_LINE_SECONDS

"""Runs a campaign in this process, or on one worker for each of pytest-xdist's gateways."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from texeltwin.fuzz.campaign.results import Results
from texeltwin.fuzz.campaign.runner import Runner
from texeltwin.fuzz.child_process.worker import Worker


def interrupt(results: Results) -> NoReturn:
    """For a signal handler. The flag is for when Hypothesis's GC callback swallows the raise."""
    results.interrupted = True
    raise KeyboardInterrupt


def run(
    results: Results,
    gateways: Sequence[str] = (),
    progress: Callable[[Results], None] = lambda _: None,
) -> None:
    """Fill `results`. Ctrl-C ends the campaign early, and keeps all that it has found."""
    campaign = results.campaign

    def receive(message: dict[str, Any]) -> None:
        results.receive(message)
        progress(results)
        if results.interrupted:
            raise KeyboardInterrupt

    try:
        if gateways:
            from texeltwin.fuzz.campaign.xdist_controller import Controller

            Controller(campaign, gateways, receive).run()
        else:
            with Worker(campaign.target, campaign.timeout) as worker:
                Runner(campaign, worker, receive).run(campaign.numbers)
    except KeyboardInterrupt:
        results.interrupted = True

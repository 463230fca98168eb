"""Runs a campaign in this process, or on one worker for each of pytest-xdist's gateways."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn

from texeltwin.fuzz.campaign.messages import Message
from texeltwin.fuzz.campaign.results import Results
from texeltwin.fuzz.campaign.runner import Runner, case_numbers
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.reduce.known import completed


def interrupt(results: Results) -> NoReturn:
    """End the campaign from a signal handler. Hypothesis's GC callback may swallow the raise."""
    results.interrupted = True
    raise KeyboardInterrupt


def run(
    results: Results,
    gateways: Sequence[str] = (),
    progress: Callable[[Results], None] = lambda _: None,
) -> None:
    """Fill `results`. Ctrl-C ends the campaign early, and keeps all that it has found."""
    # Here, since a worker on another host does not have their cases.
    known = tuple(completed(x) for x in results.settings.known_failures if x.cause)
    settings = replace(results.settings, known_failures=known)

    def receive(message: Message) -> None:
        results.receive(message)
        progress(results)
        if results.interrupted:
            raise KeyboardInterrupt

    try:
        if gateways:
            from texeltwin.fuzz.campaign.xdist_controller import Controller

            Controller(settings, gateways, receive).run()
        else:
            with ChildProcess(settings.target, settings.timeout) as child:
                Runner(settings, child, receive).run(case_numbers(settings))
    except KeyboardInterrupt:
        results.interrupted = True

"""Runs a campaign here, or spread over workers by pytest-xdist."""

from collections.abc import Callable
from typing import Any

from texeltwin.fuzz.batches import Runner
from texeltwin.fuzz.results import Results
from texeltwin.fuzz.worker import Worker


def run(
    results: Results, workers: int = 1, progress: Callable[[Results], None] = lambda _: None
) -> None:
    """Fill `results`. Ctrl-C ends the campaign early, and keeps all that it has found."""
    campaign = results.campaign

    def receive(message: dict[str, Any]) -> None:
        results.receive(message)
        progress(results)

    try:
        if workers > 1:
            from texeltwin.fuzz.distributed import spread

            spread(campaign, workers, receive)
        else:
            with Worker(campaign.target, campaign.timeout) as worker:
                Runner(campaign, worker, receive).run(0, 1)
    except KeyboardInterrupt:
        results.interrupted = True

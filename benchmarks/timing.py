"""How the benchmarks time a call."""

import statistics
import time


def median_seconds(call, calls=100, budget=2.0):
    """The median of warm calls. A slow call gets fewer, but never under five."""
    warm = time.perf_counter() + 0.3  # An idle GPU takes a while to raise its clocks.
    call()
    while time.perf_counter() < warm:
        call()
    times, end = [], time.perf_counter() + budget
    while len(times) < 5 or (len(times) < calls and time.perf_counter() < end):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)

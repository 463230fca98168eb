"""A seeded share of `python -m benchmarks.programs`."""

from collections import Counter

from benchmarks.programs import ROUTES, outcomes


def test_generated_programs_are_right_or_refused():
    counts = {route: Counter() for route in ROUTES}
    for program, route, outcome in outcomes(range(5000, 5030), "reference"):
        assert "wrong" not in outcome.runs, f"{route} {outcome.detail}\n{program.source}"
        counts[route].update(["programs", *outcome.runs])
        counts[route]["not imported"] += not outcome.imported
    for count in counts.values():
        assert count["not imported"] < 0.1 * count["programs"]
        # Refusing every shape but the example must not pass. Each program has up to four.
        assert count["right"] > 3 * count["programs"]

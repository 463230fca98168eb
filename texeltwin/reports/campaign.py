"""How a campaign ends, whether it ran here or was merged: its summary, files and exit status."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from texeltwin.fuzz.campaign.results import Results
from texeltwin.fuzz.gate.replay import Grade, Outcome
from texeltwin.fuzz.generate.plan import combinations
from texeltwin.reference.files import write_atomically
from texeltwin.reports.bug_report import write_bug_reports
from texeltwin.reports.finding import FindingView, campaign_view
from texeltwin.reports.output import Status, write_json
from texeltwin.reports.summary import Summary

# The JSON has them all.
_MAX_REASONS = 12


def _plain(results: Results, views: Sequence[FindingView]) -> dict[str, Any]:
    return {
        "seed": results.settings.seed,
        "devices": results.devices,
        "seconds": results.seconds,
        "interrupted": results.interrupted,
        "error": results.error,
        "lost_workers": results.lost,
        "findings": [view.plain() for view in views],
        "known": [
            {"cause": cause, "reason": results.reasons[cause], "occurrences": count}
            for cause, count in sorted(results.known.items())
        ],
        **results.tally.plain(),
        "unreached": results.unreached(),
        "unreached_shaders": results.unreached_shaders(),
    }


def _facts(results: Results) -> list[str]:
    tally, total = results.tally, len(combinations(results.ops))
    counts = f"{tally.graphs} graphs, {tally.nodes} nodes and {tally.executions} runs"
    facts = [f"{counts} in {results.seconds:.1f} s, with seed {results.settings.seed}"]
    facts.append(f"{tally.large} of the graphs were large, and long sums had {tally.probes} probes")
    if tally.unsupported:
        facts.append(f"{tally.unsupported} more graphs were declined")
        reasons = tally.declined.most_common(_MAX_REASONS)
        facts += [f"  {count} of them: {reason}" for reason, count in reasons]
    if tally.avoided:
        facts.append(
            f"{tally.avoided} more were left out, as likely to fail for a cause already found"
        )
    facts.append(tally.summary)
    if tally.coverage.shaders:
        reached = total - len(results.unreached())
        facts.append(f"{reached} of {total} combinations of op, dtype, storage and packing reached")
    if tally.release:
        ops = {*tally.release_coverage.ops, *(x[0] for x in tally.release_coverage.combinations)}
        facts.append(f"{tally.release} release builds reached {len(ops)} of {len(results.ops)} ops")
    if unseen := tally.unseen_layouts:
        facts.append(f"{unseen} graphs had layouts that were not checked: see `Program.layouts`")
    facts += tally.device_notes
    if results.lost:
        facts.append(f"workers were lost on {', '.join(results.lost)}")
    ranks = Counter(x.finding.rank for x in results.findings.values())
    if len(results.findings) > 1:
        facts.append(", ".join(f"{count} {rank}" for rank, count in ranks.items()))
    last = [f"{len(results.findings)} findings"]
    last += [f"{len(results.known)} known"] if results.known else []
    last += ["interrupted"] if results.interrupted else []
    return [*facts, ", ".join(last)]


def conclude(
    results: Results,
    json: Path | None,
    junit: Path | None,
    markdown: Path | None,
    html: Path | None,
) -> Status:
    """Print and write the reports. The status leaves out `results.error`: the caller raises it."""
    views = [campaign_view(results, cause) for cause in results.findings]
    outcomes = [Outcome(x.finding.cause, Grade.FAILED, x.text()) for x in views]
    for outcome in outcomes:
        print(f"\n{outcome.detail}")
    write_bug_reports(views, results.devices)
    for cause, count in results.known.items():
        print(f"\nknown: {cause}, seen {count} times\n  {results.reasons[cause]}")
        outcomes.append(Outcome(cause, Grade.KNOWN, results.reasons[cause]))
    if results.error or results.interrupted:
        outcomes.append(Outcome("campaign", Grade.NOT_RUN, results.error or "interrupted"))
    elif not results.findings:
        outcomes.append(Outcome("campaign", Grade.PASSED, seconds=results.seconds))
    facts = _facts(results)
    if results.devices:
        print("", *facts, sep="\n")
    write_json(json, _plain(results, views))
    Summary("fuzz", results.devices, facts, outcomes, results.seconds).write(junit, markdown)
    if html:
        from texeltwin.reports.html import campaign_page

        write_atomically(html, campaign_page(results).encode())
    if results.findings:
        return Status.FINDINGS
    return Status.INTERRUPTED if results.interrupted else Status.CLEAN

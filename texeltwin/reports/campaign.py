"""How a campaign ends, whether it ran here or was merged: its summary, files and exit status."""

import shlex
import textwrap
from pathlib import Path

from texeltwin.formats.case import load_case
from texeltwin.fuzz.campaign.results import Results, replay_command
from texeltwin.fuzz.gate.replay import Grade, Outcome
from texeltwin.fuzz.generate.plan import combinations
from texeltwin.reference.files import write_atomically
from texeltwin.reports.output import Status, write_json
from texeltwin.reports.summary import Summary

# The JSON has them all.
_MAX_REASONS = 12


def _described(results: Results, cause: str) -> str:
    saved = results.findings[cause]
    lines = [
        textwrap.indent(str(load_case(saved.path).graph), "  "),
        f"cause: {cause}",
        f"seen {results.occurrences[cause]} times" + ", but did not repeat" * saved.intermittent,
        replay_command(saved.path, results.campaign.target),
    ]
    if report := results.reports.get(cause):
        runner = shlex.join(["python", str(report.with_name("run_finding.py")), str(report)])
        lines.append(f"confirmed against eager PyTorch: {runner}")
    elif cause in results.reports:
        lines.append("not confirmed: eager PyTorch also misses the bounds, or cannot run it")
    return f"{saved.finding}\n" + textwrap.indent("\n".join(lines), "  ")


def _facts(results: Results) -> list[str]:
    tally, total = results.tally, len(combinations(results.campaign.ops))
    counts = f"{tally.graphs} graphs, {tally.nodes} nodes and {tally.executions} runs"
    facts = [f"{counts} in {results.seconds:.1f} s, with seed {results.campaign.seed}"]
    facts.append(f"{tally.large} of the graphs were large, and long sums had {tally.probes} probes")
    if tally.unsupported:
        facts.append(f"{tally.unsupported} more graphs were declined")
        reasons = tally.declined.most_common(_MAX_REASONS)
        facts += [f"  {count} of them: {reason}" for reason, count in reasons]
    facts.append(tally.summary)
    if tally.coverage.shaders:
        reached = total - len(results.unreached())
        facts.append(f"{reached} of {total} combinations of op, dtype, storage and packing reached")
    if tally.release:
        ops = {*tally.release_coverage.ops, *(x[0] for x in tally.release_coverage.combinations)}
        facts.append(
            f"{tally.release} release builds reached {len(ops)} of {len(results.campaign.ops)} ops"
        )
    if unseen := tally.unseen_layouts:
        facts.append(f"{unseen} graphs had layouts that were not checked: see `Program.layouts`")
    facts += tally.device_notes
    if results.lost:
        facts.append(f"workers were lost on {', '.join(results.lost)}")
    known = f", {len(results.known)} known" * bool(results.known)
    return [
        *facts,
        f"{len(results.findings)} findings{known}" + ", interrupted" * results.interrupted,
    ]


def conclude(
    results: Results,
    json: Path | None,
    junit: Path | None,
    markdown: Path | None,
    html: Path | None,
) -> Status:
    """The status leaves out `results.error`, which is the caller's to raise."""
    outcomes = [Outcome(x, Grade.FAILED, _described(results, x)) for x in results.findings]
    for outcome in outcomes:
        print(f"\n{outcome.detail}")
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
    write_json(json, results.plain())
    Summary("fuzz", results.devices, facts, outcomes, results.seconds).write(junit, markdown)
    if html:
        from texeltwin.reports.html import campaign_page

        write_atomically(html, campaign_page(results).encode())
    if results.findings:
        return Status.FINDINGS
    return Status.INTERRUPTED if results.interrupted else Status.CLEAN

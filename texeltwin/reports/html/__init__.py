"""Fills the templates. They escape every value, so names from users' files stay text."""

from collections import Counter
from typing import Any

import jinja2

from texeltwin.backends.registry import Target
from texeltwin.fuzz.campaign.results import Results
from texeltwin.fuzz.checks.model.report import Report
from texeltwin.fuzz.printable import printable
from texeltwin.fuzz.verdicts import error_map
from texeltwin.reference.dtypes import DTYPES
from texeltwin.reference.layout import PACKED_DIMS, STORAGES
from texeltwin.reports.finding import MAX_LINES, add_error_maps, campaign_view, check_views
from texeltwin.reports.html.coverage import op_rows
from texeltwin.reports.html.drawing import draw

MAX_ROWS = 400


def _render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = "{:,}".format
    environment.globals |= {
        "draw": draw,
        "error_map": error_map,
        "DTYPES": DTYPES,
        "MAX_LINES": MAX_LINES,
        "PACKED_DIMS": PACKED_DIMS,
        "STORAGES": STORAGES,
    }
    return printable(environment.get_template(template).render(values))


def campaign_page(results: Results) -> str:
    """A campaign's page. It runs the findings' cases again, for their error maps."""
    entries = [campaign_view(results, cause) for cause in results.findings]
    add_error_maps(entries, results.settings.target, results.settings.timeout)
    return _render(
        "campaign.html",
        results=results,
        tally=results.tally,
        devices=results.devices,
        finished=not (results.error or results.interrupted),
        doubts=(),
        entries=entries,
        ops=op_rows(results.tally, results.ops),
    )


def check_page(report: Report, model: str, target: Target, timeout: float) -> str:
    """A check's page. It runs the failing case again, for its error map."""
    entries = check_views(report, target)
    add_error_maps(entries, target, timeout)
    return _render(
        "check.html",
        model=model,
        report=report,
        tally=report.tally,
        devices=[report.device],
        finished=True,
        doubts=report.doubts,
        entries=entries,
        rows=report.worst_rows(MAX_ROWS),
        drift=report.worst_drift(MAX_ROWS),
        ops=Counter(op for row in report.rows.values() for op in row.ops),
    )

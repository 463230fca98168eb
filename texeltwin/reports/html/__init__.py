"""One self-contained page for a campaign or a check (docs/reports.md)."""

from texeltwin.reports.html.pages import campaign_page, check_page

__all__ = ["campaign_page", "check_page"]

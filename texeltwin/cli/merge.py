from pathlib import Path
from typing import Annotated

import typer

from texeltwin.cli import args
from texeltwin.fuzz.settings import Settings


def merge(
    context: typer.Context,
    folders: Annotated[
        list[Path],
        typer.Argument(
            exists=True, file_okay=False, help="The shards' --out folders, or one that holds them."
        ),
    ],
    out: args.Out = Settings.out,
    json: args.Json = None,
    junit: args.Junit = None,
    markdown: args.Markdown = None,
    html: args.Html = None,
) -> None:
    """Join the results of `fuzz --shard`, keeping the smallest case of each cause."""
    from texeltwin.cli.parsing import require_writable, typed_settings
    from texeltwin.fuzz.campaign import shards
    from texeltwin.reference.errors import require
    from texeltwin.reports.campaign import conclude

    out = typed_settings(context).out
    require_writable(out, json, junit, markdown, html)
    results = shards.merge(folders, out)
    for device in results.devices:
        print(f"Fuzzed {device}")
    status = conclude(results, json, junit, markdown, html)
    require(not results.error, str(results.error))
    raise typer.Exit(status)

"""The `clean` command."""

from __future__ import annotations

from typing import Annotated

import typer

from trainready.cli import options
from trainready.cli.render import output
from trainready.cli.render.changes import show_kept
from trainready.cli.render.prompts import confirmation
from trainready.cli.subcommand import subcommand
from trainready.core.home import Home
from trainready.core.text import download_size
from trainready.env.api.generations import clean


@subcommand()
def command(
    context: typer.Context,
    *,
    everything: Annotated[
        bool, typer.Option("--all", help="Also delete the previous environment, and all downloads.")
    ] = False,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    cleaned = clean(Home.locate(), confirmation(context.obj, yes=yes), everything=everything)
    total = sum(cleaned.freed.values())
    if as_json:
        output.show_json({"freed_bytes": total, "freed": cleaned.freed, "kept": cleaned.kept})
        return
    output.table((f"  {what}", download_size(size)) for what, size in cleaned.freed.items())
    output.say(f"Freed {download_size(total)}." if cleaned.freed else "There was nothing to clean.")
    show_kept(cleaned.kept)

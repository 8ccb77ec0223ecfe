"""The `uninstall` command."""

from __future__ import annotations

import typer

from trainready.cli import options
from trainready.cli.render import output
from trainready.cli.render.changes import show_kept
from trainready.cli.render.prompts import confirmation
from trainready.cli.subcommand import subcommand
from trainready.core.home import Home
from trainready.env.api.generations import delete_named
from trainready.install.uninstall import uninstall


@subcommand()
def command(context: typer.Context, *, name: options.Name = None, yes: options.Yes = False) -> None:
    """With --name, only that environment is removed."""
    home, confirm = Home.locate(name), confirmation(context.obj, yes=yes)
    if name:
        kept_in_folder = delete_named(home, confirm)
        output.say(f"Removed the environment `{name}`. `trainready clean` frees its downloads.")
        show_kept(kept_in_folder)
        return
    kept = uninstall(home, confirm)
    if kept is None:
        output.say(f"Nothing is installed in {home.root}.")
    else:
        output.say(f"Removed trainready from {home.root}.")
        show_kept(kept)

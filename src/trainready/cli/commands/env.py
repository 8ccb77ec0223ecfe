"""The `env` command."""

from __future__ import annotations

import os
from typing import Annotated, Literal

import typer

from trainready.cli import options
from trainready.cli.activation import current_shell, print_assignments, ready_home, usable_generation
from trainready.cli.render import output
from trainready.cli.subcommand import subcommand
from trainready.env import variables


@subcommand()
def command(
    *,
    name: options.Name = None,
    shell: Annotated[
        Literal["sh", "fish", "powershell", "cmd"] | None,
        typer.Option("--shell", help="Default: the shell in use."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    home = ready_home(name)
    generation, record = usable_generation(home)
    if as_json:
        changes = variables.changes(generation, record, os.environ)
        unset = [variable for variable, value in changes.items() if value is None]
        output.show_json(
            {"python": str(generation.python), "env": variables.applied({}, changes), "unset": unset}
        )
        return
    # A shell outlives updates, so it gets the link to the active environment.
    link = home.current if home.current.resolve() == generation.venv.resolve() else None
    print_assignments(shell or current_shell(), variables.changes(generation, record, os.environ, link))

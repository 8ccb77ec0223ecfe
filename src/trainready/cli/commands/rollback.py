"""The `rollback` command."""

from __future__ import annotations

from typing import Annotated

import typer

from trainready.cli import options
from trainready.cli.render import output
from trainready.cli.subcommand import subcommand
from trainready.core.home import Home
from trainready.env.api.generations import rollback, summarize


def _environment_number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise typer.BadParameter(f"{text[:40]!r} is not the number of an environment") from None


@subcommand("[NUMBER] [OPTIONS]")
def command(
    number: Annotated[
        int | None,
        typer.Argument(
            metavar="NUMBER",
            parser=_environment_number,
            help="The environment to switch to, as `list` numbers it.",
        ),
    ] = None,
    *,
    name: options.Name = None,
    as_json: options.Json = False,
) -> None:
    generation = rollback(Home.locate(name), number)
    record = generation.record()
    if as_json:
        output.show_json(summarize(generation, record, active=generation.number))
    else:
        output.say(f"Environment {generation.number} ({record.candidate.title}) is active.")

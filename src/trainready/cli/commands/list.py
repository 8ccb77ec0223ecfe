"""The `list` command."""

from __future__ import annotations

from trainready.cli import options
from trainready.cli.render import output
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.subcommand import subcommand
from trainready.core.errors import Command
from trainready.core.home import Home
from trainready.core.text import listed
from trainready.env.api.generations import GenerationSummary, list_generations


@subcommand()
def command(*, name: options.Name = None, as_json: options.Json = False) -> None:
    listing = list_generations(Home.locate(name), ConsoleReporter())
    if as_json:
        output.show_json(listing)
        return
    if not listing.environments:
        output.say(f"No environment is installed. `{Command('install').for_environment(name)}` makes one.")
    output.table(map(_row, listing.environments))
    for other in listing.named:
        output.say(f"\n--name {other.name}")
        output.table(map(_row, other.environments))


def _row(generation: GenerationSummary) -> tuple[str, ...]:
    status = "verified" if generation.verified else "not verified"
    return (
        f"{'*' if generation.active else ' '} {generation.number}",
        f"torch {generation.torch_version}",
        f"Python {generation.python}",
        generation.created[:16].replace("T", " ") + " UTC",
        f"{status}, active" if generation.active else status,
        f"with {listed(generation.profiles)}" if generation.profiles else "",
        f"{listed(generation.failed_profiles)} failed" if generation.failed_profiles else "",
    )

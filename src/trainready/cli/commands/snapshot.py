"""The `snapshot` command."""

from __future__ import annotations

from trainready.cli import options
from trainready.cli.render import output
from trainready.cli.subcommand import subcommand
from trainready.hardware.probe import take_snapshot


@subcommand()
def command(*, as_json: options.Json = False) -> None:
    """Other commands replay it with --machine."""
    output.show_json(take_snapshot())

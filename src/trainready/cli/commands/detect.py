"""The `detect` command."""

from __future__ import annotations

from trainready.cli import options
from trainready.cli.render import output
from trainready.cli.render.machines import machine_rows
from trainready.cli.subcommand import subcommand
from trainready.core.home import Home
from trainready.env.api.machines import MachineSource
from trainready.hardware.manifests import load_manifests


@subcommand()
def command(*, snapshot: options.SnapshotFile = None, as_json: options.Json = False) -> None:
    machine = MachineSource(snapshot).load(load_manifests(Home.locate().manifests))
    if as_json:
        output.show_json(machine.document())
    else:
        output.table(machine_rows(machine))

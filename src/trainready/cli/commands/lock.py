"""The `lock` command."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from trainready.cli import options
from trainready.cli.choices import choices_in
from trainready.cli.render import output
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.render.prompts import confirmation
from trainready.cli.subcommand import subcommand
from trainready.core.home import Home
from trainready.env.api.machines import MachineSource
from trainready.install.offline import OfflineRequest, write_lock


@subcommand(exclusive=[options.MACHINE_OR_PRESET])
def command(
    context: typer.Context,
    *,
    name: options.Name = None,
    path: Annotated[
        Path,
        options.path_option(
            "-o", "--output", metavar="FILE", help="The file to write. Default: pylock.toml."
        ),
    ] = Path("pylock.toml"),
    snapshot: options.SnapshotFile = None,
    preset: options.Preset = None,
    python: options.PythonMinor = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
    backend: options.BackendChoice = None,
    gpus: options.Gpus = None,
    torch: options.Torch = None,
    with_profiles: options.With = None,
    kernels: options.Kernels = None,
    jupyter: options.Jupyter = None,
) -> None:
    home = Home.locate(name)
    request = OfflineRequest(path, choices_in(context), MachineSource(snapshot, preset), python)
    written = write_lock(home, request, ConsoleReporter(home.log), confirmation(context.obj, yes=yes))
    if as_json:
        output.show_json(written.document())
        return
    output.say(f"Locked {written.summary} in {written.path}.\n")
    quoted = f'"{written.path}"' if os.name == "nt" else shlex.quote(str(written.path))
    output.table(
        [("Install it", f"uv venv --python {written.selection.lock.python} && uv pip sync {quoted}")]
    )

"""The `run` command."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Annotated

import typer

from trainready.cli import options
from trainready.cli.activation import ready_home, usable_generation
from trainready.cli.subcommand import subcommand
from trainready.core import process
from trainready.core.errors import BadInput, Command
from trainready.env import variables
from trainready_runtime import startup


@subcommand("[OPTIONS] -- COMMAND...", options_first=True)
def command(
    argv: Annotated[
        list[str] | None, typer.Argument(metavar="COMMAND...", help="The program and its arguments.")
    ] = None,
    *,
    name: options.Name = None,
) -> int:
    if not argv:
        raise BadInput("`run` needs a command", hint=Command("run", "--", "python"))
    generation, record = usable_generation(ready_home(name))
    env = variables.applied(os.environ, variables.changes(generation, record, os.environ))
    program = shutil.which(argv[0], path=env["PATH"])
    if program is None:
        raise _not_a_program(argv)
    lease = startup.hold(str(generation.venv))  # keeps the environment from being deleted while it runs
    return process.hand_over([program, *argv[1:]], env, keep_fd=lease)


def _not_a_program(argv: list[str]) -> BadInput:
    if Path(argv[0]).is_file():
        runner = "python" if argv[0].endswith(".py") else "sh"
        return BadInput(f"{argv[0]} is not an executable file", hint=Command("run", "--", runner, *argv))
    hint = ("check the command's name; ", Command("add", "PACKAGE"), " installs one")
    return BadInput(f"`{argv[0]}` was not found in this environment or on PATH", hint=hint)

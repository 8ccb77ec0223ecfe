"""The `plan` command."""

from __future__ import annotations

import sys
from typing import Annotated, Literal

import typer

from trainready.cli import options
from trainready.cli.choices import choices_in
from trainready.cli.render import output
from trainready.cli.render.plans import show_explanation, show_plan
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.subcommand import subcommand
from trainready.core.errors import NoPlan
from trainready.core.home import Home
from trainready.env.api.choices import require_plan
from trainready.env.api.machines import MachineSource
from trainready.install.plan import make_plan


@subcommand(exclusive=[options.MACHINE_OR_PRESET, ("--json", "--format")])
def command(
    context: typer.Context,
    *,
    name: options.Name = None,
    snapshot: options.SnapshotFile = None,
    preset: options.Preset = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Do not check the plan against the package indexes.")
    ] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Show every candidate, and why others were rejected.")
    ] = False,
    as_json: options.Json = False,
    file_format: Annotated[
        Literal["dockerfile", "pyproject"] | None,
        typer.Option("--format", help="Write the plan for another tool."),
    ] = None,
    backend: options.BackendChoice = None,
    gpus: options.Gpus = None,
    torch: options.Torch = None,
    with_profiles: options.With = None,
    without_profiles: options.Without = None,
    kernels: options.Kernels = None,
    jupyter: options.Jupyter = None,
    llama_cpp: options.LlamaCpp = None,
) -> int:
    source = MachineSource(snapshot, preset)
    result = make_plan(
        Home.locate(name), choices_in(context), ConsoleReporter(), source=source, offline=offline
    )
    if file_format:
        from trainready.packages.formats import render  # slow to import

        require_plan(result.plan)
        sys.stdout.write(render(file_format, result.plan, result.lock))
        output.show_findings(result.plan.findings, sys.stderr, name)
    elif as_json:
        output.show_json(result.document())
    else:
        show_plan(result.plan, result.lock, None if name else result.llama)
        if explain:
            show_explanation(result.plan, result.llama)
    return 0 if result.is_complete else NoPlan.exit_status

"""The `install` command."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from trainready.cli import options
from trainready.cli.choices import choices_in
from trainready.cli.render import output
from trainready.cli.render.install_report import show_install
from trainready.cli.render.plans import show_plan
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.render.prompts import ask, confirmation
from trainready.cli.subcommand import subcommand
from trainready.core.findings import errors_in
from trainready.core.home import Home
from trainready.env.api.machines import MachineSource
from trainready.env.store import mounts
from trainready.install.api import install
from trainready.install.request import InstallRequest
from trainready.packages.lock.lockfile import Lock
from trainready.resolve.llamacpp import LlamaCandidates
from trainready.resolve.plan import Plan
from trainready.selfinstall import launcher, search_path

NODE = "Build for a compute node, which verifies the environment on first use"


@subcommand(exclusive=[options.MACHINE_OR_PRESET])
def command(
    context: typer.Context,
    *,
    name: options.Name = None,
    yes: options.Yes = False,
    force: Annotated[bool, typer.Option("--force", help="Rebuild even if nothing has changed.")] = False,
    modify_path: Annotated[
        bool, typer.Option("--modify-path", help="Add the launcher's folder to your PATH.")
    ] = False,
    venv: Annotated[
        str | None, typer.Option("--venv", metavar="PATH", help="Put the environment in this new folder.")
    ] = None,
    bundle: Annotated[
        Path | None, options.path_option("--from", metavar="BUNDLE", help="Install offline, from a bundle.")
    ] = None,
    as_json: options.Json = False,
    backend: options.BackendChoice = None,
    gpus: options.Gpus = None,
    torch: options.Torch = None,
    with_profiles: options.With = None,
    without_profiles: options.Without = None,
    kernels: options.Kernels = None,
    jupyter: options.Jupyter = None,
    llama_cpp: options.LlamaCpp = None,
    preset: Annotated[
        str | None,
        typer.Option(
            "--for",
            metavar="NAME",
            help="The node's GPU, such as H100; `auto` resets it.",
            rich_help_panel=NODE,
        ),
    ] = None,
    snapshot: Annotated[
        Path | None,
        options.path_option(
            "--machine", metavar="FILE", help="The output of `trainready snapshot` on the node.", panel=NODE
        ),
    ] = None,
) -> int:
    """The new environment becomes active only if it passes a smoke fine-tune."""
    home = Home.locate(name)
    request = InstallRequest(choices_in(context), MachineSource(snapshot, preset), bundle, force)
    confirm = confirmation(context.obj, yes=yes)
    result = install(home, request, ConsoleReporter(home.log), confirm, preview=_preview)
    if result.llama and result.llama.failure:
        output.show_error(result.llama.failure, label="error" if result.llama.fails_install else "warning")
        output.say(stream=sys.stderr)
    program = _offer_path(home, modify_path=modify_path, yes=yes)
    if not result.environment.changed:  # no plan was shown
        output.show_findings(errors_in(result.plan.findings), sys.stderr, name)
    if as_json:
        output.show_json(result.document())
    else:
        show_install(result, program)
    for profile in result.profiles:
        if profile.failure:
            output.say(stream=sys.stderr)
            output.show_error(profile.failure, environment=name)
    return result.exit_status


def _preview(plan: Plan, lock: Lock, llama: LlamaCandidates | None) -> None:
    show_plan(plan, lock, llama, sys.stderr)
    output.say(stream=sys.stderr)


def _offer_path(home: Home, *, modify_path: bool, yes: bool) -> str:
    """Offers to put the launcher on PATH. Returns how to call trainready from the current shell."""
    path = launcher.installed(home)
    if path and mounts.is_noexec(path):
        advice = "set TRAINREADY_BIN_DIR to a folder on another drive, and run the installer again"
        output.warn(f"{path} is on a drive that is mounted `noexec`; {advice}")
        return f"sh {launcher.quoted(path)}"
    if path is None or search_path.has(path.parent):
        return "trainready"
    profile = search_path.profile()
    # `--yes` does not count as a yes here, because this edits a file that is not ours.
    if not modify_path and not yes and not search_path.was_added(path.parent):
        modify_path = bool(ask(f"Add {path.parent} to your PATH, in {profile}?", default=False))
    if modify_path and search_path.add(path.parent):
        output.say(f"Added {path.parent} to PATH in {profile}; it takes effect in new shells.", sys.stderr)
    return launcher.quoted(path)

"""The `bundle` command."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, get_args

import typer
from msgspec import to_builtins

from trainready.bundle import archives
from trainready.cli import options
from trainready.cli.choices import choices_in
from trainready.cli.render import output
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.subcommand import subcommand, usage_error
from trainready.core.home import Home
from trainready.core.text import download_size
from trainready.env.api.choices import Choices
from trainready.env.api.machines import MachineSource
from trainready.hardware.manifests import LlamaBackend
from trainready.install.offline import OfflineRequest, Written, write_bundle


@subcommand("[PATH] [OPTIONS]", exclusive=[options.MACHINE_OR_PRESET])
def command(
    context: typer.Context,
    path: Annotated[
        Path | None,
        typer.Argument(
            metavar="PATH",
            readable=False,
            help="A new folder, or a .tar, .tar.gz or .zip file. Default: trainready-bundle.",
        ),
    ] = None,
    *,
    name: options.Name = None,
    output_path: Annotated[
        Path | None, options.path_option("-o", "--output", metavar="PATH", help="The same as PATH.")
    ] = None,
    snapshot: options.SnapshotFile = None,
    preset: options.Preset = None,
    python: options.PythonMinor = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
    backend: options.BackendChoice = None,
    gpus: options.Gpus = None,
    torch: options.Torch = None,
    with_profiles: options.With = None,
    without_profiles: options.Without = None,
    kernels: options.Kernels = None,
    jupyter: options.Jupyter = None,
    llama_cpp: options.LlamaCpp = None,
) -> None:
    if path and output_path:
        raise usage_error("PATH cannot be combined with `--output`", "bundle")
    home, choices = Home.locate(name), choices_in(context)
    path = path or output_path or Path("trainready-bundle")
    request = OfflineRequest(path, choices, MachineSource(snapshot, preset), python)
    written, label = write_bundle(home, request, ConsoleReporter(home.log))
    size = sum(each.stat().st_size for each in (written.path, *written.path.glob("**/*")) if each.is_file())
    if as_json:
        output.show_json(to_builtins(label) | written.document() | {"bytes": size})
        return
    output.say(f"Bundled {written.summary} in {written.path} ({download_size(size)}).\n")
    output.table(_instructions(written, _install_flags(written, choices, name)))


def _install_flags(written: Written, choices: Choices, name: str | None) -> list[str]:
    flags = []
    if choices.backend:
        flags += ["--backend", choices.backend]
    if choices.llama_cpp and choices.llama_cpp in get_args(LlamaBackend):
        flags += ["--llama-cpp", choices.llama_cpp]
    if name:
        flags += ["--name", name]
    for profile in written.selection.candidate.profiles:
        flags += ["--with", profile.name]
    return flags


def _instructions(written: Written, flags: list[str]) -> Iterator[tuple[str, str]]:
    """Yields the commands to run on the target machine, written for its system."""
    archive, suffix = written.path.name, archives.suffix_of(written.path)
    folder = archive[: -len(suffix)] if suffix else archive
    if written.platform.startswith("windows"):
        unpack = f'tar -xf "{archive}"'
        install = f'powershell -ExecutionPolicy Bypass -File "{folder}\\install.ps1"'
    else:
        unpack = f"{'unzip' if suffix == '.zip' else 'tar -xf'} {shlex.quote(archive)}"
        install = f"sh {shlex.quote(folder)}/install.sh"
    if suffix:
        yield "Unpack it there", unpack
    yield "Install it there", " ".join([install, *flags])

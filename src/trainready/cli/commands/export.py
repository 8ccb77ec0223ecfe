"""The `export` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from trainready.cli import options
from trainready.cli.activation import ready_home
from trainready.cli.render import output
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.subcommand import subcommand
from trainready.core import process
from trainready.core.errors import Command
from trainready.core.text import download_size
from trainready.export.export import Exported, export
from trainready.export.parity import ParityCheck
from trainready.export.request import Format, make_request
from trainready.export.source import find_source
from trainready.studio.jobs import record_finished

LOADERS = {"gguf": "the gguf package read it back", "llama.cpp": "llama.cpp loaded it"}


@subcommand("DIR [OPTIONS]")
def command(
    source: Annotated[
        str, typer.Argument(metavar="DIR", help="A run's output, a checkpoint, or any model or PEFT adapter.")
    ],
    *,
    file_format: Annotated[
        Format, typer.Option("--format", case_sensitive=False, help="What to write.")
    ] = "gguf",
    weight_type: Annotated[
        str | None,
        typer.Option(
            "--type",
            "--quantize",
            metavar="TYPE",
            help="f16, bf16, q8_0 (the default for gguf), q5_k_m, q4_k_m and more.",
        ),
    ] = None,
    path: Annotated[
        str | None,
        typer.Option(
            "--output", metavar="PATH", help="A .gguf file or a folder. Default: in the current folder."
        ),
    ] = None,
    with_projector: Annotated[
        bool | None,
        typer.Option(
            "--projector/--no-projector",
            help="Require, or leave out, the second GGUF file that a vision model needs for images.",
        ),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export.")] = False,
    base: Annotated[
        str | None,
        typer.Option(
            "--base",
            metavar="NAME",
            help="The adapter's base model, if it has moved or was stored in 4 bits.",
        ),
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the code that comes with the model.")
    ] = False,
    repository: Annotated[
        str | None,
        typer.Option("--push-to-hub", metavar="OWNER/NAME", help="Also upload it, with a model card."),
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Make a new Hub repository public.")] = False,
    as_json: options.Json = False,
) -> None:
    model = find_source(source, base, trust_remote_code=trust_remote_code)
    request = make_request(
        model,
        file_format,
        weight_type,
        path,
        overwrite=overwrite,
        repository=repository,
        public=public,
        with_projector=with_projector,
    )
    home = ready_home()
    exported = export(request, home, ConsoleReporter(home.log))
    if model.run and not model.is_checkpoint:
        argv = ["export", str(model.folder), "--format", file_format, "--output", exported.output]
        record_finished(home, "export", argv, str(model.folder), model.run.attempt, result=exported)
    if as_json:
        output.show_json(exported)
    else:
        _show(exported)


def _show(exported: Exported) -> None:
    check = exported.check
    files = exported.output
    if exported.projector:
        files += f" and its projector for images, {Path(exported.projector).name}"
    output.say(f"Exported {files} ({download_size(exported.bytes)})")
    output.say(f"  {LOADERS.get(check.loaded_by, 'transformers loaded it')}: {_result(check)}")
    if exported.image_check:
        output.say(f"  On a test image: {_result(exported.image_check)}")
    if exported.url:
        output.say(f"  It is on the Hub, at {exported.url}")
    if exported.modelfile:
        output.say("\nTo use it:")
        output.say(f"  {Command('chat', exported.output)}")
        output.say(f"  {process.quote(['ollama', 'create', 'NAME', '--file', exported.modelfile])}")
    elif exported.kind == "gguf-adapter":
        serve = Command("serve", "BASE.gguf", "--", "--lora", exported.output)
        if exported.projector:  # `serve` reads the run's image size from it
            serve = serve.plus("--mmproj", exported.projector)
        output.say(f"\nTo use it:\n  {serve}")


def _result(check: ParityCheck) -> str:
    tokens = f"{check.same_tokens} of {check.positions} top tokens match the trained model's"
    return f"{tokens}, and the logits' deviation is {check.deviation:.2g} (limit {check.tolerance:.2g})"

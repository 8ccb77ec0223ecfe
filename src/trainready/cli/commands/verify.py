"""The `verify` command."""

from __future__ import annotations

import re
import sys
from typing import Annotated

import typer

from trainready.cli import options
from trainready.cli.render import output
from trainready.cli.render.evidence import show_evidence
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.subcommand import subcommand
from trainready.core.errors import BadInput
from trainready.core.home import Home
from trainready.env.api.verify import VerifyRequest, explain_failure, verify
from trainready.env.verify.smoke import VerifyOptions


def _parse_seconds(text: str) -> float:
    if not re.fullmatch(r"\d{1,7}(\.\d+)?", text) or float(text) == 0:
        raise typer.BadParameter(f"{text!r} is not a number of seconds")
    return float(text)


@subcommand()
def command(
    *,
    name: options.Name = None,
    model: Annotated[
        str | None, typer.Option("--model", metavar="NAME", help="Use a real model: a Hub name or a folder.")
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            "--timeout",
            parser=_parse_seconds,
            metavar="SECONDS",
            help="How long one check may run without output.",
        ),
    ] = None,
    python: options.ExternalPython = None,
    backend: options.ExpectedBackend = None,
    as_json: options.Json = False,
) -> int:
    if model is not None and not model.strip():
        raise BadInput("`--model` is empty", hint="give a Hub name or a folder, or leave the option out")
    home, request = Home.locate(name), VerifyRequest(VerifyOptions(model, timeout), python, backend)
    evidence = verify(home, request, ConsoleReporter(None if python else home.log))
    if as_json:
        output.show_json(evidence)
    else:
        show_evidence(evidence, name)
    if evidence.passed:
        return 0 if evidence.fully_passed else 1
    output.say(stream=sys.stderr)
    output.show_error(explain_failure(home, request, evidence), environment=name)
    return BadInput.exit_status if evidence.blame == "input" else 1

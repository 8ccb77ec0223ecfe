"""The `eval` command."""

from __future__ import annotations

from typing import Annotated

import typer

from trainready.cli import options, train_flags
from trainready.cli.activation import ready_home
from trainready.cli.render import output
from trainready.cli.render.evaluation import show_report
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.subcommand import subcommand
from trainready.evaluation.request import DEFAULT_SAMPLES, OPTIONS, make_request
from trainready.evaluation.runtime import evaluate


@train_flags.with_some_training_options(OPTIONS)
@subcommand("RUN --data FILE [OPTIONS]")
def command(
    context: typer.Context,
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run's output, a checkpoint, or a LoRA adapter.")
    ],
    *,
    against: Annotated[
        str | None,
        typer.Option(
            "--against", metavar="RUN", help="Compare with this run or model instead of the base model."
        ),
    ] = None,
    base: Annotated[
        str | None, typer.Option("--base", metavar="NAME", help="The run's base model, if it has moved.")
    ] = None,
    samples: Annotated[
        int,
        typer.Option(
            "--samples",
            parser=options.whole_number(0, 10**6),
            metavar="N",
            help="How many answers to show side by side.",
        ),
    ] = DEFAULT_SAMPLES,
    as_json: options.Json = False,
) -> None:
    request = make_request(
        run, train_flags.given_options(context), against=against, base=base, samples=samples
    )
    home = ready_home()
    report = evaluate(request, home, ConsoleReporter(home.log))
    if as_json:
        output.show_json(report)
    else:
        show_report(report)

"""The `train` command."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Annotated

import typer

from trainready.cli import options, train_flags
from trainready.cli.activation import ready_home
from trainready.cli.render import output, train_report
from trainready.cli.render.train_progress import ConsoleWatcher
from trainready.cli.subcommand import subcommand
from trainready.env.api.pending import require_suitable_machine
from trainready.train import training
from trainready.train.outcome import RunOutcome
from trainready.train.request import TrainRequest, layered, make_request

STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # no system has all four


@train_flags.with_training_options
@subcommand("--model NAME --data FILE --output DIR [OPTIONS]")
def command(
    context: typer.Context,
    *,
    config: Annotated[
        str | None,
        typer.Option(
            "--config",
            metavar="FILE",
            help="A YAML or TOML file with these options as keys. Flags override it.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> int:
    given = train_flags.given_options(context)
    if config is not None:
        from trainready.train.config import read_config  # slow to import

        given = layered(read_config(config), given)
    request = make_request(given)
    home = ready_home()
    if not request.mode.dry_run:
        require_suitable_machine(home)
    with closing(ConsoleWatcher(request)) as watcher, _stop_gracefully(watcher):
        outcome = training.train(request, home, watcher, context.obj)
    if request.is_done:
        done = f"The run in {request.settings.output} has finished its {outcome.steps} steps"
        output.say(f"{done}; a larger `--max-steps` or `--epochs` continues it.", sys.stderr)
    if as_json:
        output.show_json(_document(request, outcome))
    elif outcome.status == "planned":
        train_report.show_dry_run(request.settings, outcome)
    elif outcome.status == "finished":
        train_report.show_result(request, outcome)
    sys.stdout.flush()  # so that the warnings come last
    for warning in outcome.loss_warnings:
        output.warn(warning)
    if outcome.error:
        output.show_error(outcome.error)
        return outcome.error.exit_status
    return 0


@contextmanager
def _stop_gracefully(watcher: training.Watcher) -> Iterator[None]:
    """Makes Ctrl-C and the other stop signals request a checkpoint, instead of ending the process."""

    def request_stop(number: int, _: object) -> None:
        watcher.stop_asked = True
        if signal.Signals(number).name == "SIGHUP":  # a closing terminal sends it twice
            signal.signal(number, signal.SIG_IGN)

    previous = {}
    for number in signal.Signals:
        if number.name in STOP_SIGNALS and signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            previous[number] = signal.signal(number, request_stop)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _document(request: TrainRequest, outcome: RunOutcome) -> dict[str, object]:
    document: dict[str, object] = {
        "output": request.settings.output or None,
        "status": outcome.status,
        "steps": outcome.steps,
        "loss": outcome.loss,
        "plan": outcome.plan,
        "warnings": outcome.warnings,
    }
    if outcome.status == "planned":
        assert outcome.plan
        document["samples"] = outcome.samples
        document["fits"] = sum(outcome.plan["memory"].values()) <= outcome.plan["free_memory_bytes"]
    if outcome.error:
        document["error"] = output.error_document(outcome.error)
    return document

"""`train`: a fine-tune on the user's own model and data."""

from __future__ import annotations

import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager

from trainready.cli import node
from trainready.cli.render import output, train_report
from trainready.cli.render.train_progress import ConsoleWatcher
from trainready.cli.train_flags import given_flags
from trainready.core.home import Home
from trainready.core.reporter import redact
from trainready.train import training
from trainready.train.outcome import RunOutcome
from trainready.train.request import TrainRequest, layered, make_order


def train(arguments: Namespace) -> int:
    given = given_flags(arguments)
    if arguments.config is not None:
        from trainready.train.config import read_config

        given = layered(read_config(arguments.config), given)
    order, home = make_order(given), Home.locate()
    node.activate_pending(home)
    if not order.mode.dry_run:
        node.require_suitable(home)
    with closing(ConsoleWatcher(order)) as watcher, _signals_ask_to_stop(watcher):
        outcome = training.train(order, home, watcher, arguments.words)
    if order.is_done:
        done = f"The run in {order.settings.output} has finished its {outcome.steps} steps"
        output.say(f"{done}; a larger `--max-steps` or `--epochs` goes on with it.", sys.stderr)
    if arguments.json:
        output.show_json(_document(order, outcome))
    elif outcome.status == "planned":
        train_report.show_dry_run(order.settings, outcome)
    elif outcome.status == "finished":
        train_report.show_result(order, outcome)
    for warning in outcome.doubts:
        sys.stdout.flush()  # so that it comes last
        output.labelled("warning", warning, sys.stderr)
    if outcome.error:
        output.show_error(outcome.error)
    return outcome.error.exit_status if outcome.error else 0


@contextmanager
def _signals_ask_to_stop(watcher: training.Watcher) -> Iterator[None]:
    def ask(number: int, _: object) -> None:
        watcher.stop_asked = True
        if signal.Signals(number).name == "SIGHUP":  # a closing terminal sends it twice
            signal.signal(number, signal.SIG_IGN)

    numbers = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]
    before = {each: signal.signal(each, ask) for each in numbers if signal.getsignal(each) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _document(order: TrainRequest, outcome: RunOutcome) -> dict[str, object]:
    document: dict[str, object] = {"output": order.settings.output or None}
    document |= {name: getattr(outcome, name) for name in ("status", "steps", "loss", "plan", "warnings")}
    if outcome.status == "planned":
        assert outcome.plan
        document["samples"] = outcome.samples
        document["fits"] = sum(outcome.plan["memory"].values()) <= outcome.plan["free_memory_bytes"]
    if outcome.error:
        document["error"] = {
            name: redact(getattr(outcome.error, name)) for name in ("message", "details", "hint")
        }
    return document

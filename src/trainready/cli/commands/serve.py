"""The `serve` command."""

from __future__ import annotations

import ipaddress
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

import typer
from msgspec.structs import asdict

from trainready.cli import options
from trainready.cli.activation import ready_home
from trainready.cli.render import output
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.render.serving import show_endpoint, warn_if_context_reduced
from trainready.cli.subcommand import passed_on, subcommand
from trainready.core.errors import BadInput
from trainready.llamacpp.provide import require_llama
from trainready.llamacpp.server import LOOPBACK, free_port
from trainready.serve.hosting import DEFAULT_PORT, announced, hosted
from trainready.serve.models import find_model

# These would make llama-server load another model, or listen elsewhere, than we tell the user.
RESERVED_FLAGS = re.compile(
    r"-m|-a|-mmu|--(model|alias|host|port|api-key(-file)?|api-prefix|ssl-\w+-file|mmproj-url)"
)
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@subcommand("MODEL [OPTIONS] [-- LLAMA-SERVER ARGUMENTS]", passes_on=True)
def command(
    context: typer.Context,
    model: options.Model,
    *,
    port: options.Port = DEFAULT_PORT,
    host: options.Host = LOOPBACK,
    context_length: Annotated[int | None, options.context_option("the longest that fits")] = None,
    fetch_images: Annotated[
        bool, typer.Option("--fetch-images", help="Download the pictures that clients name by URL.")
    ] = False,
    as_json: options.Json = False,
) -> int:
    arguments = passed_on(context)
    _refuse_reserved_flags(arguments)
    free_port(host, port)  # fail now, not after minutes of converting or downloading
    home = ready_home()
    reporter = ConsoleReporter(home.log)
    found = find_model(model, home, reporter)
    llama = require_llama(home, reporter)
    if not ipaddress.ip_address(host).is_loopback:
        reporter.warn(
            f"other machines can reach the server on {host}, and the key and all text travel unencrypted; "
            "beyond a network that you trust, use an SSH tunnel or a TLS proxy"
        )
    hosting = hosted(
        llama,
        found,
        home,
        reporter,
        context=context_length,
        arguments=arguments,
        host=host,
        port=port,
        fetch_images=fetch_images,
    )
    with hosting as (server, endpoint), announced(home, endpoint, reporter), suppress(KeyboardInterrupt):
        for number in STOP_SIGNALS:
            signal.signal(number, _stop)
        warn_if_context_reduced(context_length, endpoint, reporter)
        if as_json:
            output.show_json(asdict(endpoint) | {"api_key": server.key})
        else:
            show_endpoint(endpoint, server.key)
        sys.stdout.flush()
        output.say("Serving until Ctrl-C.", sys.stderr)
        server.wait()
        output.show_error(server.failure())  # not raised: `--json` has already printed its one document
        return 1
    return 0


def _refuse_reserved_flags(arguments: Sequence[str]) -> None:
    for argument in arguments:
        flag = argument.replace("_", "-").partition("=")[0]
        if RESERVED_FLAGS.fullmatch(flag):
            hint = (
                "the model, its name, the address and the key are set by `trainready serve`: see its `--help`"
            )
            raise BadInput(f"`{flag}` cannot be passed on to llama-server", hint=hint)


def _stop(*_: object) -> None:
    """Stops serving, and ignores further signals: wrappers such as `timeout` send theirs twice."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt

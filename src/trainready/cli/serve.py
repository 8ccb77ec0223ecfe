"""`serve`: a model behind OpenAI's and Anthropic's APIs. Also the flags that `chat` and `start` share."""

from __future__ import annotations

import argparse
import ipaddress
import re
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import asdict

from trainready.cli import node
from trainready.cli.render import output
from trainready.cli.render.progress import ConsoleReporter
from trainready.core.errors import BadInput
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.llamacpp.provide import require_llama
from trainready.llamacpp.server import LOOPBACK, free_port
from trainready.serve.hosting import DEFAULT_PORT, Endpoint, announced, hosted
from trainready.serve.models import find_model

MODEL_HELP = "a run's folder, a GGUF file, or a Hub name such as owner/repo:Q4_K_M"
# Those that would have it listen, or load, other than where and what we tell the user.
OURS = re.compile(r"-m|-a|--(model|alias|host|port|api-key(-file)?|api-prefix|ssl-\w+-file)")

STOPS = (signal.SIGINT, signal.SIGTERM)


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        found = re.fullmatch(r"([0-9]{1,9})(k?)", text.strip().lower())
        if not found or not least <= (number := int(found[1]) * (1024 if found[2] else 1)) <= most:
            raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a whole number from {least} to {most}")
        return number

    return parse


def address(text: str) -> str:
    text = text.strip().strip("[]").lower()
    try:
        return str(ipaddress.ip_address(LOOPBACK if text == "localhost" else text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not an IP address such as 0.0.0.0") from None


def add_shared_flags(parser: argparse.ArgumentParser, default_context: str) -> None:
    tokens = whole_number(256, 2**24)
    parser.add_argument("--context", type=tokens, metavar="TOKENS", help=f"by default {default_context}")
    parser.add_argument("--json", action="store_true", help="print one JSON document, and nothing else")


def warn_of_less_context(asked: int | None, endpoint: Endpoint, reporter: Reporter) -> None:
    """llama-server holds it to the length that the model was trained on, and says so only in its log."""
    if asked and endpoint.context < asked:
        reporter.warn(f"{endpoint.model} takes {endpoint.context:,} tokens of context, and not {asked:,}")


def pass_on_after_dashes(parser: argparse.ArgumentParser) -> None:
    """argparse itself would take the first word after `--` for a positional that was left out."""
    parse = parser.parse_known_args

    def split(words: Sequence[str], namespace: Any = None) -> Any:
        end = words.index("--") if "--" in words else len(words)
        known, unknown = parse(words[:end], namespace)
        known.passed_on = list(words[end + 1 :])
        return known, unknown

    parser.parse_known_args = split  # type: ignore[method-assign, assignment]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [options] [-- LLAMA-SERVER'S ARGUMENTS]"
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    ports = f"by default {DEFAULT_PORT}; 0 takes a free one"
    parser.add_argument("--port", type=whole_number(0, 65535), default=DEFAULT_PORT, help=ports)
    hosts = f"by default {LOOPBACK}; 0.0.0.0 lets other machines in"
    parser.add_argument("--host", type=address, default=LOOPBACK, metavar="ADDRESS", help=hosts)
    add_shared_flags(parser, "the longest that fits")
    pass_on_after_dashes(parser)


def serve(arguments: argparse.Namespace) -> int:
    for word in arguments.passed_on:
        if OURS.fullmatch(flag := word.replace("_", "-").partition("=")[0]):
            hint = (
                "the model, its name, the address and the key are set by `trainready serve`: see its `--help`"
            )
            raise BadInput(f"`{flag}` cannot be passed on to llama-server", hint=hint)
    host, port = arguments.host, arguments.port
    free_port(host, port)  # before minutes of converting or fetching
    home = Home.locate()
    node.activate_pending(home)
    reporter = ConsoleReporter(home.log)
    model = find_model(arguments.model, home, reporter)
    llama = require_llama(home, reporter)
    if not ipaddress.ip_address(host).is_loopback:
        reporter.warn(
            f"other machines can reach the server on {host}, and the key and all text travel unencrypted; "
            "beyond a network that you trust, use an SSH tunnel or a TLS proxy"
        )
    hosting = hosted(
        llama,
        model,
        home,
        reporter,
        context=arguments.context,
        arguments=arguments.passed_on,
        host=host,
        port=port,
    )
    with hosting as (server, endpoint), announced(home, endpoint, reporter), suppress(KeyboardInterrupt):
        for number in STOPS:
            signal.signal(number, _stop)
        warn_of_less_context(arguments.context, endpoint, reporter)
        if arguments.json:
            output.show_json(asdict(endpoint) | {"api_key": server.key})
        else:
            _show(endpoint, server.key)
        sys.stdout.flush()
        output.say("Serving until Ctrl-C.", sys.stderr)
        server.wait()
        output.show_error(server.failure())  # not raised: stdout has had its one document
        return 1
    return 0


def _stop(*_: object) -> None:
    """Wrappers such as `timeout` send it twice, and the second would turn a clean end into an error."""
    for number in STOPS:
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


def _show(endpoint: Endpoint, key: str) -> None:
    rows = {
        "Model": f"{endpoint.model}, on {endpoint.device}, {endpoint.context:,} tokens of context",
        "OpenAI": f"{endpoint.url}/v1",
        "Anthropic": endpoint.url,
        "API key": key,
        "Log": endpoint.log,
    }
    output.table(rows.items())

"""`export`: a run as files that other programs read."""

from __future__ import annotations

import shlex
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from trainready.cli import node
from trainready.cli.render import output
from trainready.core.text import download_size

if TYPE_CHECKING:
    from trainready.export.export import Exported

FORMATS = ("gguf", "gguf-adapter", "merged", "adapter")
LOADERS = {"gguf": "the gguf package read it back", "llama.cpp": "llama.cpp loaded it"}


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="DIR", help="a run's output, a checkpoint, or any model or PEFT adapter")
    add("--format", type=str.lower, choices=FORMATS, default="gguf", help="default: gguf")
    add(
        "--type",
        "--quantize",
        metavar="TYPE",
        help="f16, bf16, q8_0 (gguf's default), q5_k_m, q4_k_m and more",
    )
    add("--output", metavar="PATH", help="a .gguf file or a folder; by default in the current folder")
    add("--overwrite", action="store_true", help="replace an earlier export")
    add("--base", metavar="NAME", help="the adapter's base model, where it has moved or was stored in 4 bits")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    add("--push-to-hub", metavar="OWNER/NAME", help="also upload it, with a model card")
    add("--public", action="store_true", help="make a new Hub repository public")
    add("--json", action="store_true", help="print one JSON document, and nothing else")


def export(arguments: Namespace) -> None:
    from trainready.cli.render.progress import ConsoleReporter
    from trainready.core.home import Home
    from trainready.export import export as exporting
    from trainready.export.request import make_order
    from trainready.export.source import find_source

    order = make_order(
        find_source(arguments.source, arguments.base, trust_remote_code=arguments.trust_remote_code),
        arguments.format,
        arguments.type,
        arguments.output,
        overwrite=arguments.overwrite,
        repository=arguments.push_to_hub,
        public=arguments.public,
    )
    home = Home.locate()
    node.activate_pending(home)
    exported = exporting.export(order, home, ConsoleReporter(home.log))
    if arguments.json:
        output.show_json(exported)
    else:
        _show(exported)


def _show(exported: Exported) -> None:
    check = exported.check
    output.say(f"Exported {exported.output} ({download_size(exported.bytes)})")
    same = f"{check.same_tokens} of {check.positions} tokens are the trained model's"
    off = f"its logits are off by {check.deviation:.2g}, where {check.tolerance} is allowed"
    output.say(f"  {LOADERS.get(check.loaded_by, 'transformers loaded it')}: {same}, and {off}")
    if exported.url:
        output.say(f"  It is on the Hub, at {exported.url}")
    if exported.modelfile:
        output.say("\nTo use it:")
        output.say(f"  trainready chat {shlex.quote(exported.output)}")
        output.say(f"  ollama create NAME --file {shlex.quote(exported.modelfile)}")
    elif exported.kind == "gguf-adapter":
        output.say(f"\nTo use it:\n  trainready serve BASE.gguf -- --lora {shlex.quote(exported.output)}")

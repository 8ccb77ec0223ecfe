"""`chat`: a model in the terminal. Its words go to stdout, and all else to stderr."""

from __future__ import annotations

import argparse
import re
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from importlib import import_module

from msgspec.structs import asdict

from trainready.cli import INTERRUPTED, node
from trainready.cli.render import output
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.serve import MODEL_HELP, add_shared_flags, warn_of_less_context, whole_number
from trainready.core.errors import BadInput
from trainready.core.home import Home
from trainready.llamacpp.provide import require_llama
from trainready.serve.conversation import Conversation, Rejected, Reply, sampling
from trainready.serve.hosting import hosted
from trainready.serve.models import find_base, find_model

CONTEXT = 8192  # all that fits would take seconds to clear, and leave no room for `--compare`
MAX_PROMPT_BYTES = 8 * 2**20
FENCE = '"""'
HELP = f"Ctrl-C stops an answer, {FENCE} encloses several lines, /clear starts anew, and /bye ends the chat."
CUT = {"length": "cut at `--max-tokens`", "context": "cut because the context is full: see `--context`"}


def temperature(text: str) -> float:
    if not re.fullmatch(r"[0-9]\.?|[0-9]?\.[0-9]{1,9}", text.strip()):
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a temperature such as 0 or 0.7")
    return float(text)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [PROMPT] [options]"
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    # With nargs="?" it could not follow a flag.
    parser.add_argument(
        "prompt", metavar="PROMPT", help="answer this and end; piped text is added"
    ).required = False
    parser.add_argument("--compare", action="store_true", help="also ask the model that the run started from")
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument(
        "--temperature", type=temperature, metavar="T", help="0 always takes the likeliest token"
    )
    parser.add_argument("--max-tokens", type=whole_number(1, 2**24), metavar="N", help="the longest answer")
    add_shared_flags(parser, str(CONTEXT))


def chat(arguments: argparse.Namespace) -> None:
    prompt = _one_prompt(arguments)
    home = Home.locate()
    node.activate_pending(home)
    reporter = ConsoleReporter(home.log)
    models = {"base": find_base(arguments.model, home, reporter)} if arguments.compare else {}
    models["tuned"] = find_model(arguments.model, home, reporter)
    llama = require_llama(home, reporter)
    limits = sampling(arguments.temperature, arguments.max_tokens, compare=arguments.compare)
    with ExitStack() as stack:
        chats = {}
        for label, model in models.items():
            hosting = hosted(llama, model, home, reporter, context=arguments.context or CONTEXT)
            server, endpoint = stack.enter_context(hosting)
            warn_of_less_context(arguments.context, endpoint, reporter)
            chats[label] = Conversation(server, endpoint.context, arguments.system, *limits)
        if prompt is None:
            _converse(chats)
        elif arguments.json:
            replies = {label: asdict(each.ask(prompt, lambda *_: None)) for label, each in chats.items()}
            output.show_json(replies["tuned"] | {"base": replies.get("base")})
        else:
            _answer(chats, prompt)


def _one_prompt(arguments: argparse.Namespace) -> str | None:
    at_terminal = sys.stdin is not None and sys.stdin.isatty()
    if at_terminal and arguments.prompt is None and not arguments.json:
        return None
    piped = "" if at_terminal or sys.stdin is None else _piped()
    if not (prompt := "\n\n".join(filter(str.strip, [arguments.prompt or "", piped]))):
        raise BadInput("there is no prompt to answer", hint='trainready chat MODEL "Hello"')
    return prompt


def _piped() -> str:
    notice = threading.Timer(2, output.say, ["Waiting for the end of the text on stdin", sys.stderr])
    notice.start()
    try:
        raw = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    finally:
        notice.cancel()
    if len(raw) > MAX_PROMPT_BYTES:
        raise BadInput(f"stdin holds more than {MAX_PROMPT_BYTES // 2**20} MiB", hint="send a shorter text")
    encoding = "utf-16" if raw.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    return raw.decode(encoding, errors="replace").replace("\r\n", "\n").rstrip("\n")


def _converse(chats: dict[str, Conversation]) -> None:
    with suppress(ImportError):  # editing and history, where this Python has them
        import_module("readline")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(INTERRUPTED))  # which, unlike Ctrl-C, ends the chat
    output.say(HELP, sys.stderr)
    while True:
        try:
            question = _typed()
            command = question.strip().lower()
            if command in ("/bye", "/exit", "/quit"):
                return
            if command == "/clear":
                for each in chats.values():
                    each.turns.clear()
            elif re.fullmatch(r"/[a-z?]*", command):
                output.say(HELP, sys.stderr)
            elif command:
                _answer(chats, question)
        except EOFError:
            output.say(stream=sys.stderr)
            return
        except KeyboardInterrupt:
            output.say("\nStopped. /bye ends the chat.", sys.stderr)
        except Rejected as error:
            output.show_error(error)


def _typed() -> str:
    def line(prompt: str) -> str:
        if sys.stdout.isatty():
            return input(prompt)
        print(prompt, end="", file=sys.stderr, flush=True)  # `input` would put it among the answers
        return input()

    output.say(stream=sys.stderr)
    if not (text := line("> ")).startswith(FENCE):
        return text
    while not text[len(FENCE) :].rstrip().endswith(FENCE):
        text += "\n" + line("  ")
    return text.rstrip()[len(FENCE) : -len(FENCE)].strip("\n")


def _answer(chats: dict[str, Conversation], question: str) -> None:
    for label, each in chats.items():
        if len(chats) > 1:
            print(output.styled(f"{label}:", "label", sys.stdout), flush=True)
        reply = each.ask(question, _Printer())
        print(flush=True)
        output.say(f"  [{'; '.join(_remarks(reply, each.forgotten))}]", sys.stderr)


class _Printer:
    thinking = False

    def __call__(self, text: str, thinking: bool) -> None:
        if thinking != self.thinking:
            print("thinking: " if thinking else "\n\n", end="", file=sys.stderr, flush=True)
        self.thinking = thinking
        print(output.plain(text), end="", file=sys.stderr if thinking else sys.stdout, flush=True)


def _remarks(reply: Reply, forgotten: int) -> list[str]:
    speed = reply.generated_tokens_per_second
    remarks = [
        f"prompt: {reply.prompt_tokens:,} tokens, {reply.prompt_tokens_per_second or 0:,.0f} a second",
        f"answer: {reply.generated_tokens:,} tokens, {speed:,.1f} a second"
        if speed
        else "answer: too short to time",
    ]
    if reply.finish in CUT:
        remarks.append(CUT[reply.finish])
    if forgotten:
        remarks.append(f"to make room, the oldest {forgotten} of the earlier turns are forgotten")
    return remarks

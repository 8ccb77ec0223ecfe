"""Runs a chat in the terminal. The model's replies go to stdout, and everything else to stderr."""

from __future__ import annotations

import re
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from trainready.cli.render import output
from trainready.core.errors import BadInput, Interrupted, TrainreadyError
from trainready.core.text import plural
from trainready.serve.attachments import attached, takes_no_pictures, typed_path
from trainready.serve.conversation import Conversation, Reply

FENCE = '"""'
HELP = f"Ctrl-C stops an answer, {FENCE} encloses several lines, /clear starts over, and /bye ends the chat."
PICTURE_HELP = "/image FILE attaches a picture to your next message. An empty line sends it alone."
CUT = {"length": "cut at `--max-tokens`", "context": "cut because the context is full: see `--context`"}


def converse(chats: dict[str, Conversation], pictures: Sequence[str], text_only: str | None) -> None:
    """Reads messages and prints each model's replies, until the user leaves.

    `pictures` go with the first message. `text_only` names a model in the chat that takes none.
    """
    with suppress(ImportError):  # line editing and history, if this Python has them
        import_module("readline")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(Interrupted.exit_status))  # Ctrl-C only stops a reply
    help_text = HELP if text_only else f"{HELP}\n{PICTURE_HELP}"
    output.say(help_text, sys.stderr)
    waiting = list(pictures)
    while True:
        try:
            message = _read_message()
            command = message.strip().lower()
            if command in ("/bye", "/exit", "/quit"):
                return
            if command == "/clear":
                waiting.clear()
                for chat in chats.values():
                    chat.turns.clear()
            elif named := re.fullmatch(r"/image(?:\s+(.+))?", message.strip(), re.IGNORECASE):
                if text_only:
                    raise takes_no_pictures(text_only)
                waiting.append(attached(typed_path(named[1] or "")))
                output.say(f"Your next message will have {plural(len(waiting), 'picture')}.", sys.stderr)
            elif re.fullmatch(r"/[a-z?]*", command):
                output.say(help_text, sys.stderr)
            elif command or waiting:
                sent, waiting = waiting, []
                answer(chats, message, sent)
        except EOFError:
            output.say(stream=sys.stderr)
            return
        except KeyboardInterrupt:
            output.say("\nStopped. /bye ends the chat.", sys.stderr)
        except BadInput as error:
            output.show_error(error)


def _read_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # `input` would print it among the replies
    return input()


def _read_message() -> str:
    """Reads one line, or several between fences."""
    output.say(stream=sys.stderr)
    text = _read_line("> ")
    if not text.startswith(FENCE):
        return text
    while not text[len(FENCE) :].rstrip().endswith(FENCE):
        text += "\n" + _read_line("  ")
    return text.rstrip()[len(FENCE) : -len(FENCE)].strip("\n")


def answer(chats: dict[str, Conversation], message: str, pictures: Sequence[str]) -> None:
    """Streams each model's reply to one message."""
    for label, chat in chats.items():
        if len(chats) > 1:
            output.say_styled(f"{label}:", "label")
        printer = _ReplyPrinter()
        try:
            reply = chat.ask(message, printer, pictures)
        except TrainreadyError:
            if printer.has_printed:  # the error starts on a line of its own
                print(flush=True)
            raise
        print(flush=True)
        output.say(f"  [{'; '.join(_statistics(reply, chat.forgotten))}]", sys.stderr)


class _ReplyPrinter:
    """Prints a reply as it arrives, with the model's reasoning on stderr."""

    thinking = False
    has_printed = False

    def __call__(self, text: str, thinking: bool) -> None:
        if thinking != self.thinking:
            print("thinking: " if thinking else "\n\n", end="", file=sys.stderr, flush=True)
        self.thinking, self.has_printed = thinking, True
        print(output.plain(text), end="", file=sys.stderr if thinking else sys.stdout, flush=True)


def _statistics(reply: Reply, dropped_turns: int) -> list[str]:
    parts = [f"prompt: {reply.prompt_tokens:,} tokens at {reply.prompt_tokens_per_second or 0:,.0f} tokens/s"]
    if speed := reply.generated_tokens_per_second:
        parts.append(f"answer: {reply.generated_tokens:,} tokens at {speed:,.1f} tokens/s")
    else:
        parts.append("answer: too short to time")
    if reply.finish in CUT:
        parts.append(CUT[reply.finish])
    if dropped_turns:
        parts.append(f"to fit the context, the oldest {dropped_turns} of the earlier turns were dropped")
    return parts

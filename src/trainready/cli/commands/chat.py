"""The `chat` command."""

from __future__ import annotations

import re
import sys
import threading
from contextlib import ExitStack
from typing import Annotated

import typer
from msgspec.structs import asdict

from trainready.cli import options
from trainready.cli.activation import ready_home
from trainready.cli.render import output
from trainready.cli.render.conversation import answer, converse
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.render.serving import warn_if_context_reduced
from trainready.cli.subcommand import subcommand
from trainready.core.errors import BadInput
from trainready.llamacpp.provide import require_llama
from trainready.serve.attachments import attached, takes_no_pictures
from trainready.serve.conversation import Conversation, sampling
from trainready.serve.hosting import hosted
from trainready.serve.models import find_base, find_model

DEFAULT_CONTEXT = 8192  # the longest that fits would be slow to allocate, and leave no memory for `--compare`
MAX_PROMPT_BYTES = 8 * 2**20
PICTURE_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff")


def _parse_temperature(text: str) -> float:
    if not re.fullmatch(r"[0-9]\.?|[0-9]?\.[0-9]{1,9}", text.strip()):
        raise typer.BadParameter(f"{text[:40]!r} is not a temperature such as 0 or 0.7")
    return float(text)


@subcommand("MODEL [PROMPT] [OPTIONS]")
def command(
    model: options.Model,
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="PROMPT", help="Answer this and exit. Text piped to stdin is appended."),
    ] = None,
    *,
    images: Annotated[
        list[str] | None,
        typer.Option(
            "--image", metavar="FILE", help="Attach a picture to the first message. May be repeated."
        ),
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also ask the base model that the run started from.")
    ] = False,
    system: Annotated[str | None, typer.Option("--system", metavar="TEXT", help="The system prompt.")] = None,
    temperature: Annotated[
        float | None,
        typer.Option(
            "--temperature",
            parser=_parse_temperature,
            metavar="T",
            help="The sampling temperature; 0 is greedy.",
        ),
    ] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            "--max-tokens",
            parser=options.whole_number(1, 2**24),
            metavar="N",
            help="The maximum length of a reply.",
        ),
    ] = None,
    context_length: Annotated[int | None, options.context_option(str(DEFAULT_CONTEXT))] = None,
    as_json: options.Json = False,
) -> None:
    pictures = [attached(name) for name in images or ()]
    prompt = _full_prompt(prompt, as_json=as_json, has_pictures=bool(pictures))
    home = ready_home()
    reporter = ConsoleReporter(home.log)
    models = {"base": find_base(model, home, reporter)} if compare else {}
    models["tuned"] = find_model(model, home, reporter)
    for found in models.values():
        if pictures and not found.projector:  # known before the model loads
            raise takes_no_pictures(found.name)
    llama = require_llama(home, reporter)
    limits = sampling(temperature, max_tokens, compare=compare)
    with ExitStack() as stack:
        chats, text_only = {}, None
        for label, found in models.items():
            hosting = hosted(llama, found, home, reporter, context=context_length or DEFAULT_CONTEXT)
            server, endpoint = stack.enter_context(hosting)
            warn_if_context_reduced(context_length, endpoint, reporter)
            chats[label] = Conversation(server, endpoint.context, system, *limits)
            if not endpoint.images:
                text_only = found.name
        if pictures and text_only:
            raise takes_no_pictures(text_only)
        if prompt is None:
            converse(chats, pictures, text_only)
        elif as_json:
            replies = {
                label: asdict(chat.ask(prompt, lambda *_: None, pictures)) for label, chat in chats.items()
            }
            output.show_json(replies["tuned"] | {"base": replies.get("base")})
        else:
            answer(chats, prompt, pictures)


def _full_prompt(argument: str | None, *, as_json: bool, has_pictures: bool) -> str | None:
    """Returns the argument followed by any piped text, or None for an interactive chat."""
    is_terminal = sys.stdin is not None and sys.stdin.isatty()
    if is_terminal and argument is None and not as_json:
        return None
    piped = "" if is_terminal or sys.stdin is None else _read_stdin()
    prompt = "\n\n".join(part for part in (argument, piped) if part and part.strip())
    if not prompt and not has_pictures:
        raise BadInput("there is no prompt to answer", hint='trainready chat MODEL "Hello"')
    return prompt


def _read_stdin() -> str:
    notice = threading.Timer(2, output.say, ["Waiting for the end of the text on stdin", sys.stderr])
    notice.start()
    try:
        raw = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    finally:
        notice.cancel()
    if len(raw) > MAX_PROMPT_BYTES:
        raise BadInput(f"stdin has more than {MAX_PROMPT_BYTES // 2**20} MiB", hint="send a shorter text")
    if raw.startswith(PICTURE_SIGNATURES):
        raise BadInput("stdin is a picture, and only text is read there", hint="name it with `--image FILE`")
    if b"\0" in raw:
        raise BadInput("stdin is not UTF-8 text: it contains NUL bytes", hint="save the file as UTF-8")
    return raw.decode("utf-8-sig", errors="replace").replace("\r\n", "\n").rstrip("\n")

"""Starts llama-server for a model, sized to this machine, and records it so that other commands find it."""

from __future__ import annotations

import re
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from msgspec import Meta, Struct

from trainready.core import documents
from trainready.core.errors import Damaged
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.core.storage import is_locked, locked
from trainready.env.store.home_layout import SERVER_NAME
from trainready.llamacpp.build import LlamaCpp
from trainready.llamacpp.projector import Projector
from trainready.llamacpp.server import LOOPBACK, ProjectorError, Server, new_key, running
from trainready.serve.limits import fitting_arguments
from trainready.serve.models import Model
from trainready.serve.projectors import chosen_projector
from trainready.serve.system_messages import tolerant
from trainready_runtime.core.host_limits import read_host_limits
from trainready_runtime.core.storage import replace_file

DEFAULT_PORT = 8080
KEPT_LOGS = 20


class Endpoint(Struct, frozen=True, kw_only=True):
    """What a client needs to know about a server, except its API key."""

    url: str  # OpenAI's clients take it with `/v1`, and Anthropic's without
    model: str
    file: str
    context: int
    tools: bool  # whether the chat template supports tool calls
    images: bool = False  # whether the model takes pictures
    device: str
    log: str


class StoredKey(Struct):
    key: Annotated[str, Meta(pattern=r"^[A-Za-z0-9._~-]{16,}\Z")]


def private_folder(home: Home, name: str = "") -> Path:
    home.serving.mkdir(mode=0o700, parents=True, exist_ok=True)
    (home.serving / name).mkdir(exist_ok=True)
    return home.serving / name


def stored_api_key(home: Home, reporter: Reporter) -> str:
    """Returns the API key, creating it on first use. It never changes, so clients are set up only once."""
    file = private_folder(home) / "key.json"
    with locked(file.with_suffix(".lock"), reporter.say, "making the API key"):
        if not file.exists():
            replace_file(file, documents.encode(StoredKey(new_key())).encode(), mode=0o600)
    return documents.read(file, StoredKey, Damaged, "delete that file, and a new key is made").key


@contextmanager
def hosted(
    llama: LlamaCpp,
    model: Model,
    home: Home,
    reporter: Reporter,
    *,
    context: int | None = None,
    arguments: Sequence[str] = (),
    host: str = LOOPBACK,
    port: int = 0,
    fetch_images: bool = False,
) -> Iterator[tuple[Server, Endpoint]]:
    """Runs llama-server for the model until the block ends.

    Without a `context`, llama-server takes the longest one that leaves all layers on the GPU.
    A model with a projector is reached through the gateway, which prepares its pictures.
    """
    chat, projector = model.chat_settings(), chosen_projector(model.projector, arguments)
    own = ["--model", str(model.file), "--alias", model.name]
    own += fitting_arguments(read_host_limits(), on_gpu=bool(llama.devices))
    own += ["--ctx-size", str(context)] if context else []
    if not {"-np", "--parallel"} & set(arguments):
        # By default four slots share one KV cache, each reports the whole of it as its context, and
        # all their requests fail when they overflow it together. One slot makes requests queue.
        own += ["--parallel", "1"]
    if chat.thinking_is_off and not {"-rea", "--reasoning"} & set(arguments):
        own += ["--reasoning", "off"]  # llama-server's own default is on; a request can still ask for it
    device = ", ".join(each.name for each in llama.devices) or "CPU"
    log, key = _new_log(home), stored_api_key(home, reporter)
    has_own_template = any(word.startswith("--chat-template") for word in arguments)

    def start(projector: Projector | None) -> Server:
        words = [*own, *arguments]
        if not projector:
            return stack.enter_context(running(llama, words, log=log, host=host, port=port, key=key))
        from trainready.serve.gateway import gateway
        from trainready.serve.pictures import converter

        words = [*projector.arguments(presized=True), *words]
        upstream = stack.enter_context(running(llama, words, log=log))
        convert = converter(projector, fetch=fetch_images)
        return stack.enter_context(gateway(upstream, convert, host=host, port=port, key=key))

    with ExitStack() as stack:
        with reporter.working(f"Loading {model.name} on {device}"), TemporaryDirectory() as folder:
            if not has_own_template and (template := tolerant(chat.template)):
                Path(folder, "chat.jinja").write_bytes(template.encode())
                own += ["--chat-template-file", str(Path(folder, "chat.jinja"))]
            try:
                server = start(projector)
            except ProjectorError as error:
                if not projector or projector != model.projector:  # the user has named it
                    raise
                reporter.warn(
                    f"{model.name} will take no pictures, since {projector.file} did not load: "
                    f"{error.message}; {error.hint}"
                )
                server = start(None)
        if not has_own_template and not chat.template:
            reporter.warn(
                f"{model.name} has no chat template, so it gets ChatML, and may answer with nonsense"
            )
        facts = server.client.get("/props").json()
        yield (
            server,
            Endpoint(
                url=server.url,
                model=model.name,
                file=str(model.file),
                context=facts["default_generation_settings"]["n_ctx"],
                tools=facts.get("chat_template_caps", {}).get("supports_tools", True),
                images=facts.get("modalities", {}).get("vision", False),
                device=device,
                log=str(log),
            ),
        )


def _new_log(home: Home) -> Path:
    folder = private_folder(home, "logs")
    for old in _own_files(folder, ".log")[: 1 - KEPT_LOGS]:
        with suppress(OSError):
            old.unlink()
    return folder / f"{_new_name()}.log"


def _own_files(folder: Path, suffix: str) -> list[Path]:
    """Returns the files that `_new_name` named, oldest first."""
    return sorted(path for path in folder.glob(f"*{suffix}") if re.fullmatch(SERVER_NAME, path.stem))


def _new_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"


@contextmanager
def announced(home: Home, endpoint: Endpoint, reporter: Reporter) -> Iterator[None]:
    """Records a running server. The record is valid only while it is locked, so a killed server's is not."""
    record = private_folder(home, "servers") / f"{_new_name()}.json"
    try:
        with locked(record.with_suffix(".lock"), reporter.say, "listing the servers"):
            documents.write(record, endpoint)
            yield
    finally:
        _forget(record)


def being_served(home: Home) -> Iterator[Endpoint]:
    """Yields the running servers, newest first, and deletes the records of dead ones."""
    for record in reversed(_own_files(home.serving / "servers", ".json")):
        if is_locked(record.with_suffix(".lock")):
            yield documents.read(record, Endpoint, Damaged, "restart that `trainready serve`")
        else:
            _forget(record)


def _forget(record: Path) -> None:
    for path in (record, record.with_suffix(".lock")):
        with suppress(OSError):
            path.unlink()

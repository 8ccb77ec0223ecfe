"""Runs llama-server with an API key, waits for its model to load, and explains its failures."""

from __future__ import annotations

import errno
import os
import re
import secrets
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import httpx

from trainready.core import process
from trainready.core.errors import BadInput, Command, Hint, TrainreadyError
from trainready.core.process import Exit
from trainready.llamacpp.build import LlamaCpp

LOOPBACK = "127.0.0.1"
LOADING_SECONDS = 900  # since the last line in the log; reading weights from a slow disk prints nothing
START_ATTEMPTS = 4
_UNKNOWN_CAUSE = Command("doctor")
LESS_MEMORY = "choose a smaller model, a smaller quant or a shorter `--context`"
_BAD_TEMPLATE = "export the model again, with a chat template that llama.cpp can read"
_BAD_PROJECTOR = "check that the projector is whole, is this model's own, and is not newer than llama.cpp"
# The hint for each pattern in the log. The first pattern that matches a line wins.
CAUSES: dict[str, Hint] = {
    "unknown (model architecture|pre-tokenizer)": (
        "name a newer build: ",
        Command("install", "--llama-cpp", "PATH"),
    ),
    r"out of (device )?memory|OutOf\w+Memory|failed to allocate": LESS_MEMORY,
    "clip_init: failed|mtmd_init_from_file: error|failed to load multimodal model": _BAD_PROJECTOR,
    "couldn't bind": "run it again, or name another port",
    "error while handling argument|error: invalid argument": "`llama-server --help` lists the options",
    "failed to open GGUF file": "check that path",
    r"error loading model|gguf_init\w*: ": "the file is damaged or incomplete: download or export it again",
    "chat template": _BAD_TEMPLATE,
    "error|GGML_ASSERT": Command("doctor", "--deep", "--fix"),
}


class ChatTemplateError(TrainreadyError):
    """llama-server cannot parse the model's chat template."""


class ProjectorError(TrainreadyError):
    """llama-server loads the model, but not its projector."""


@dataclass
class Server:
    """A running llama-server, with a client that sends its API key."""

    url: str  # without `/v1`
    key: str
    client: httpx.Client
    _program: process.Watched
    _log: Path | None

    def ended(self, within: float = 0) -> bool:
        return self._program.has_ended(within)

    def wait(self) -> None:
        """Blocks until the server exits."""
        while not self.ended():
            time.sleep(0.25)  # on Windows, Ctrl-C interrupts a sleep but not a wait for a process

    def gave_no_reason(self) -> bool:
        """Returns whether the server gave up with no cause in its log."""
        ended = self._program.exit()
        return ended.status == 1 and explain(ended)[1] == _UNKNOWN_CAUSE

    def failure(self) -> TrainreadyError:
        """Returns the error that explains why the server does not answer."""
        what, hint = explain(self._program.exit(timeout=2))
        details = f"Its log is {self._log}." if self._log else ""
        errors: dict[Hint, type[TrainreadyError]] = {
            _BAD_TEMPLATE: ChatTemplateError,
            _BAD_PROJECTOR: ProjectorError,
        }
        error = errors.get(hint, TrainreadyError)
        return error(f"llama-server {what}", hint=hint, details=details)


def explain(ended: Exit) -> tuple[str, Hint]:
    """Returns what happened to a server, and the next step."""
    if ended.timed_out:
        last_line = f": {ended.last_line}" if ended.last_line else ""
        return f"hangs, and was stopped{last_line}", Command("doctor")
    if ended.out_of_memory:
        return ended.explain(), LESS_MEMORY
    # Errors from before it began to listen were not fatal.
    lines = re.split(r"server is listening|listening on http", ended.output)[-1].splitlines()[-40:]
    problems = [line for line in lines if not re.match(r"[\d.]* ?[ID] ", line)]  # not info or debug
    for pattern, hint in CAUSES.items():
        for line in problems:
            if re.search(pattern, line, re.IGNORECASE):
                without_timestamp = re.sub(r"^[0-9.]+ [A-Z] ", "", line)
                return f"{ended.describe()}: {without_timestamp.strip()[:300]}", hint
    return ended.describe(), _UNKNOWN_CAUSE


def new_key() -> str:
    return "sk-" + secrets.token_hex(24)


def free_port(host: str = LOOPBACK, port: int = 0) -> int:
    """Checks that a server could listen on `port`, and returns it. For 0, picks a free port."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as listener:
            return int(listener.getsockname()[1])
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            hint = "stop the program that has it, or name another with `--port`"
            raise TrainreadyError(f"port {port} is in use on {host}", hint=hint) from None
        hint = "`--host` takes an address of this machine, and `--port` one that this user may open"
        raise BadInput(
            f"cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}", hint=hint
        ) from None


def url_of(host: str, port: int) -> str:
    """Returns the URL at which a client on this machine reaches the server."""
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def client_for(url: str, key: str) -> httpx.Client:
    """Returns a client without a read timeout, since a long prompt on a CPU takes many minutes."""
    return httpx.Client(
        base_url=url,
        headers={"Authorization": f"Bearer {key}"},
        timeout=httpx.Timeout(10, read=None),
        trust_env=False,
        verify=False,  # plain HTTP, so no certificates need loading
        limits=httpx.Limits(max_keepalive_connections=0),  # the server drops idle connections unannounced
    )


@contextmanager
def running(
    llama: LlamaCpp,
    arguments: Sequence[str],
    *,
    log: Path | None = None,
    host: str = LOOPBACK,
    port: int = 0,
    key: str | None = None,
    timeout: float = LOADING_SECONDS,
) -> Iterator[Server]:
    """Runs a server for the block, which starts once the model is loaded. `log` is overwritten."""
    port, key = free_port(host, port), key or new_key()
    devices = ",".join(device.id for device in llama.devices) or "none"
    command = [str(llama.program("llama-server")), "--device", devices, *arguments]
    command += ["--offline", "--host", host, "--port", str(port)]
    # Nearly every flag has a LLAMA_ variable, and some add keys, open tunnels or let clients run commands.
    env = {name: value for name, value in llama.variables().items() if not name.upper().startswith("LLAMA_")}
    env["LLAMA_API_KEY"] = key
    if log:
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_bytes(b"")
    url = url_of(host, port)
    with (
        log.open("a+b") if log else tempfile.TemporaryFile("a+b") as output,
        client_for(url, key) as client,
        ExitStack() as programs,
    ):
        # llama-server logs from a thread that it does not wait for at exit. On a busy machine the lines
        # with the cause can be lost, and only another start gives them.
        for attempt in range(1, START_ATTEMPTS + 1):
            program = programs.enter_context(process.watched(command, output, env=env))
            server = Server(url, key, client, program, log)
            if _wait_until_loaded(server, output, timeout):
                break
            if attempt == START_ATTEMPTS or not server.gave_no_reason():
                raise server.failure()
        try:
            yield server
        except httpx.TransportError as error:
            if not str(error.request.url).startswith(url):
                raise
            raise server.failure() from None


def _wait_until_loaded(server: Server, output: IO[bytes], timeout: float) -> bool:
    """Returns False if the server ends or hangs instead."""
    log_size = 0
    deadline = time.monotonic() + timeout
    while not server.ended(within=0.03) and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if server.client.get("/health", timeout=2).is_success:
                return True
        size = os.fstat(output.fileno()).st_size
        if size > log_size:
            log_size = size
            deadline = time.monotonic() + timeout
    return False

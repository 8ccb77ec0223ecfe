"""What a tool that a chat's model may call looks like, whether it is built in or on an MCP server."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, Literal, NamedTuple, TypeVar

from msgspec import Struct

T = TypeVar("T")
BuiltinName = Literal["search", "python", "canvas"]
IsCancelled = Callable[[], bool]

BUILTIN_SERVER = "studio"
MAX_RESULT_LENGTH = 12_000  # characters; more would not fit the context


class Cancelled(Exception):
    """The user has stopped the answer while a tool ran."""


class Source(Struct, frozen=True):
    """A web page that a result quotes."""

    title: str
    url: str


class Outcome(NamedTuple):
    succeeded: bool
    text: str  # what the model reads
    sources: tuple[Source, ...] = ()


class Tool(NamedTuple):
    server: str
    description: str
    schema: dict[str, Any]
    run: Callable[[dict[str, Any], IsCancelled], Outcome]


def builtin(description: str, parameter: str, run: Callable[[str, IsCancelled], Outcome]) -> Tool:
    """Returns a tool that takes one text. Small models get more parameters wrong."""

    def run_checked(arguments: dict[str, Any], is_cancelled: IsCancelled) -> Outcome:
        text = arguments.get(parameter)
        if not isinstance(text, str) or not text.strip():
            return Outcome(False, f"`{parameter}` must be a string that is not empty.")
        return run(text, is_cancelled)

    schema = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
    return Tool(BUILTIN_SERVER, description, schema, run_checked)


def result_of(future: Future[T], is_cancelled: IsCancelled) -> T:
    """Waits for a future's result. Raises Cancelled as soon as the user stops the answer."""
    while not wait([future], 0.1).done:
        if is_cancelled():
            future.cancel()
            raise Cancelled
    return future.result()


def in_background(function: Callable[[], T]) -> Future[T]:
    """Runs a function in a thread that, unlike an executor's, does not delay studio's exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # a panic in a Rust library is no Exception
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future

"""Connects to the user's MCP servers. They are configured in a file that the page cannot change."""

from __future__ import annotations

import json
import threading
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
import msgspec
from anyio.from_thread import BlockingPortal, start_blocking_portal

from trainready.core.errors import BadInput
from trainready.core.reporter import redact
from trainready.studio.tool import Cancelled, IsCancelled, Outcome, Tool, result_of

if TYPE_CHECKING:
    from mcp import Client

START_SECONDS, CALL_SECONDS = 60, 600  # `npx` and `uvx` fetch a server when it first starts
CHECK_SECONDS = 15


class Entry(msgspec.Struct):
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = {}
    disabled: bool = False


def read_servers(file: Path) -> dict[str, Entry]:
    hint = 'write it as {"mcpServers": {"NAME": {"command": "PROGRAM", "args": ["..."]}}}'
    try:
        servers = msgspec.convert(json.loads(file.read_bytes())["mcpServers"], dict[str, Entry])
    except FileNotFoundError:
        return {}
    except (KeyError, TypeError):
        raise BadInput(f"{file} has no `mcpServers`", hint=hint) from None
    except (OSError, ValueError, msgspec.ValidationError, RecursionError) as error:
        raise BadInput(f"cannot read {file}: {error}", hint=hint) from None
    for name, entry in servers.items():
        if bool(entry.command) == bool(entry.url):
            raise BadInput(f"in {file}, `{name}` needs either a `command` or a `url`", hint=hint)
    return {name: entry for name, entry in servers.items() if not entry.disabled}


def _cause(error: BaseException) -> str:
    while inner := getattr(error, "exceptions", None):
        error = inner[0]
    return redact(str(error) or type(error).__name__)[:300].rstrip(".")


async def _list_tools(client: Client, seconds: float) -> list[Any]:
    with anyio.fail_after(seconds):
        pages = [await client.list_tools()]
        while pages[-1].next_cursor:
            pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
    return [tool for page in pages for tool in page.tools]


@asynccontextmanager
async def _connected(entry: Entry, log_file: Path) -> AsyncIterator[Client]:
    import httpx2  # these take seconds to import, so only for whoever uses tools
    from mcp import Client, StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client

    with anyio.fail_after(START_SECONDS) as limit, log_file.open("a", encoding="utf-8") as log:
        async with AsyncExitStack() as stack:
            if entry.url:
                http = httpx2.AsyncClient(headers=entry.headers, timeout=CALL_SECONDS)
                transport = streamable_http_client(
                    entry.url, http_client=await stack.enter_async_context(http)
                )
            else:
                command = str(Path(entry.command).expanduser()) if entry.command[0] == "~" else entry.command
                parameters = StdioServerParameters(
                    command=command, args=entry.args, env=entry.env, cwd=entry.cwd
                )
                transport = stdio_client(parameters, log)
            # Without a cache, a list of tools proves that the server is alive.
            client = Client(transport, read_timeout_seconds=CALL_SECONDS, cache=None)
            await stack.enter_async_context(client)
            limit.deadline = float("inf")
            yield client


class McpServer:
    """One server. It is checked before each use, and started again if it has crashed."""

    def __init__(self, name: str, entry: Entry, log: Path) -> None:
        self.name, self.entry, self._log = name, entry, log
        self.tools: dict[str, Tool] = {}
        self.failure: str | None = None
        self.hung_at_start = False
        self._lock, self._stack = threading.Lock(), ExitStack()
        self._connection: tuple[BlockingPortal, Client] | None = None
        self._is_calling = False

    def ensure_running(self) -> None:
        """Updates `tools` and `failure`, starting the server if it does not answer."""
        with self._lock:
            if self._is_calling:  # it may be too busy to answer, and a restart would end the call
                return
            if self._connection:
                with suppress(Exception):
                    self._read_tools(CHECK_SECONDS)
                    return
            self._start()

    def _start(self) -> None:
        self.close()
        try:
            portal = self._stack.enter_context(start_blocking_portal())
            connection = portal.wrap_async_context_manager(_connected(self.entry, self._log))
            self._connection = portal, self._stack.enter_context(connection)
            self._read_tools(START_SECONDS)
            self.failure, self.hung_at_start = None, False
        except Exception as error:  # one failing server must not disable the others
            self.close()
            self.failure, self.hung_at_start = self._explain(error), isinstance(error, TimeoutError)

    def _read_tools(self, seconds: float) -> None:
        assert self._connection
        portal, client = self._connection
        self.tools = {
            each.name: Tool(
                self.name, each.description or "", each.input_schema, partial(self._call, each.name)
            )
            for each in portal.call(_list_tools, client, seconds)
        }

    def _explain(self, error: Exception) -> str:
        if self.entry.command and isinstance(error, FileNotFoundError):
            missing = error.filename or self.entry.command
            return f"`{missing}` was not found; install it, or give its full path"
        cause = "it did not answer in time" if isinstance(error, TimeoutError) else _cause(error)
        if self.entry.url:
            return f"{cause}; check its `url` and `headers`, and that it is running"
        return f"{cause}; its output is in {self._log}"

    def _call(self, name: str, arguments: dict[str, Any], is_cancelled: IsCancelled) -> Outcome:
        """Calls a tool once. A call that fails is never repeated, because it may have had its effect."""
        self.ensure_running()
        with self._lock:
            if not self._connection:
                return Outcome(False, f"The tool's server could not be started again: {self.failure}")
            portal, client = self._connection
            self._is_calling = True
        try:
            result = result_of(portal.start_task_soon(client.call_tool, name, arguments), is_cancelled)
        except Cancelled:
            raise
        except Exception as error:
            return Outcome(
                False, f"The tool's server failed, and the call may have run: {self._explain(error)}"
            )
        finally:
            self._is_calling = False
        text = "\n".join(getattr(part, "text", f"[{part.type}, not shown]") for part in result.content)
        return Outcome(not result.is_error, text or json.dumps(result.structured_content))

    def close(self) -> None:
        with suppress(Exception):  # a server that has died raises as it is left
            self._stack.close()
        self._connection, self.tools = None, {}

"""Connects to the user's MCP servers. They are configured in a file that the page cannot change."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import wait
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio
import msgspec
from anyio.from_thread import BlockingPortal, start_blocking_portal

from trainready.core.errors import BadInput
from trainready.core.reporter import redact

if TYPE_CHECKING:
    from mcp import Client

START_SECONDS, CALL_SECONDS = 60, 600  # `npx` and `uvx` fetch a server when it first starts
MAX_RESULT_LENGTH = 12_000  # characters; more would not fit the context


class Entry(msgspec.Struct):
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = {}
    disabled: bool = False


class Tool(NamedTuple):
    server: str
    name: str  # as its server knows it
    description: str
    schema: dict[str, Any]
    client: Client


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
    return redact(str(error) or type(error).__name__)[:300]


class Tools:
    def __init__(self, file: Path, log: Path) -> None:
        self.file, self.log = file, log
        self._lock, self._stack = threading.Lock(), ExitStack()
        self._entries: dict[str, Entry] = {}
        self._portal: BlockingPortal | None = None
        self._tools: dict[str, Tool] = {}
        self.failures: dict[str, str] = {}

    def offered(self, *, retry: bool = False) -> dict[str, Tool]:
        """Returns the tools by the names that the model sees. Servers restart when the file changes."""
        with self._lock:
            if (entries := read_servers(self.file)) != self._entries or (retry and self.failures):
                self.close()
                self._entries = entries
                self._portal = self._stack.enter_context(start_blocking_portal())
                for name, entry in entries.items():
                    try:
                        connection = self._portal.wrap_async_context_manager(self._connected(entry))
                        client, tools = self._stack.enter_context(connection)
                        self._add(name, client, tools)
                    except Exception as error:  # one failing server must not disable the others
                        self.failures[name] = f"{_cause(error)}; its output is in {self.log}"
            return dict(self._tools)

    def overview(self) -> list[dict[str, Any]]:
        tools = self.offered(retry=True)
        return [
            {
                "name": server,
                "tools": [name for name, tool in tools.items() if tool.server == server],
                "failure": self.failures.get(server),
            }
            for server in self._entries
        ]

    def _add(self, server: str, client: Client, listed: list[Any]) -> None:
        for tool in listed:
            name = re.sub(r"[^\w-]", "_", f"{server}_{tool.name}" if tool.name in self._tools else tool.name)
            self._tools.setdefault(
                name, Tool(server, tool.name, tool.description or "", tool.input_schema, client)
            )

    @asynccontextmanager
    async def _connected(self, entry: Entry) -> AsyncIterator[tuple[Client, list[Any]]]:
        import httpx2  # these take seconds to import, so only for whoever uses tools
        from mcp import Client, StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        with anyio.fail_after(START_SECONDS) as limit, self.log.open("a", encoding="utf-8") as log:
            async with AsyncExitStack() as stack:
                if entry.url:
                    http = httpx2.AsyncClient(headers=entry.headers, timeout=CALL_SECONDS)
                    transport = streamable_http_client(
                        entry.url, http_client=await stack.enter_async_context(http)
                    )
                else:
                    command = (
                        str(Path(entry.command).expanduser()) if entry.command[0] == "~" else entry.command
                    )
                    parameters = StdioServerParameters(
                        command=command, args=entry.args, env=entry.env, cwd=entry.cwd
                    )
                    transport = stdio_client(parameters, log)
                client = await stack.enter_async_context(Client(transport, read_timeout_seconds=CALL_SECONDS))
                pages = [await client.list_tools()]
                while pages[-1].next_cursor:
                    pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
                limit.deadline = float("inf")
                yield client, [tool for page in pages for tool in page.tools]

    def call(
        self, tool: Tool, arguments: dict[str, Any], is_cancelled: Callable[[], bool]
    ) -> tuple[bool, str]:
        """Calls a tool, and returns whether it succeeded and its output."""
        assert self._portal
        try:
            future = self._portal.start_task_soon(tool.client.call_tool, tool.name, arguments)
            while not wait([future], 0.2).done:
                if is_cancelled() and future.cancel():
                    return False, "The user stopped it."
            result = future.result()
        except Exception as error:
            self.failures[tool.server] = _cause(error)
            return False, f"The tool's server failed: {_cause(error)}"
        text = "\n".join(getattr(part, "text", f"[{part.type}, not shown]") for part in result.content)
        text = text or json.dumps(result.structured_content)
        if len(text) > MAX_RESULT_LENGTH:
            text = text[:MAX_RESULT_LENGTH] + "\n[cut]"
        return not result.is_error, text

    def close(self) -> None:
        with suppress(Exception):  # a server that has died raises as it is left
            self._stack.close()
        self._entries, self._tools, self.failures = {}, {}, {}

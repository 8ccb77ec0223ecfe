"""Offers a chat's model the tools that the user has switched on, and runs its calls."""

from __future__ import annotations

import re
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any

from trainready.core.errors import BadInput
from trainready.core.reporter import Reporter
from trainready.studio import python_sandbox, web_search
from trainready.studio.jobs import problem
from trainready.studio.mcp_servers import McpServer, read_servers
from trainready.studio.tool import MAX_RESULT_LENGTH, BuiltinName, Cancelled, IsCancelled, Outcome, Tool

# By switch: the name that the model sees, and the tool. The canvas is the page's alone, and takes no calls.
BUILTIN_TOOLS = {"search": ("web_search", web_search.TOOL), "python": ("run_python", python_sandbox.TOOL)}


class Tools:
    def __init__(self, file: Path, log: Path) -> None:
        self.file, self.log = file, log
        self._lock = threading.Lock()
        self._servers: dict[str, McpServer] = {}

    def offered(
        self, builtin: Collection[BuiltinName], *, servers: bool, reporter: Reporter
    ) -> dict[str, Tool]:
        """Returns the tools by the names that the model sees, and warns of servers that do not start."""
        tools = dict(named for switch, named in BUILTIN_TOOLS.items() if switch in builtin)
        for server in self._configured() if servers else ():
            if not server.hung_at_start:  # or each message would wait a minute for it
                server.ensure_running()
            if server.failure:
                reporter.warn(f"the tools of `{server.name}` may be missing: {server.failure}")
            for name, tool in server.tools.items():
                unique = f"{server.name}_{name}" if name in tools else name
                tools.setdefault(re.sub(r"[^\w-]", "_", unique), tool)
        return tools

    def _configured(self) -> list[McpServer]:
        """Returns the servers that the file lists now, and stops those whose entry has changed."""
        with self._lock:
            entries = read_servers(self.file)
            for name, server in list(self._servers.items()):
                if server.entry != entries.get(name):
                    self._servers.pop(name).close()
            for name, entry in entries.items():
                self._servers.setdefault(name, McpServer(name, entry, self.log))
            return [self._servers[name] for name in entries]

    def configuration(self) -> dict[str, Any]:
        """Describes the file of MCP servers for the page, without starting any."""
        try:
            return {"file": str(self.file), "servers": list(read_servers(self.file)), "problem": None}
        except BadInput as error:
            return {"file": str(self.file), "servers": [], "problem": problem(error)}

    def overview(self) -> list[dict[str, Any]]:
        """Starts the MCP servers, and lists their tools for the page."""
        servers = self._configured()
        for server in servers:
            server.ensure_running()
        return [{"name": each.name, "tools": list(each.tools), "failure": each.failure} for each in servers]

    def call(self, tool: Tool, arguments: dict[str, Any], is_cancelled: IsCancelled) -> Outcome:
        try:
            outcome = tool.run(arguments, is_cancelled)
        except Cancelled:
            return Outcome(False, "The user stopped it.")
        except Exception as error:  # such as a library that a virus scanner blocks
            return Outcome(False, f"The tool could not run: {error}")
        if len(outcome.text) > MAX_RESULT_LENGTH:
            return outcome._replace(text=f"{outcome.text[:MAX_RESULT_LENGTH]}\n[cut]")
        return outcome

    def close(self) -> None:
        with self._lock:
            while self._servers:
                self._servers.popitem()[1].close()

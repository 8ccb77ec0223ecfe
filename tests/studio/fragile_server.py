"""A real MCP server that can crash. With a socket and a key, it serves HTTP to those who send that key."""

import os
import sys
from pathlib import Path

import uvicorn
from mcp.server import MCPServer
from starlette.responses import Response

server = MCPServer("fragile")


@server.tool()
def process_id() -> str:
    """Returns the server's process id."""
    return str(os.getpid())


@server.tool()
def crash(trace: str) -> str:
    """Adds a line to the file `trace`, and crashes."""
    with Path(trace).open("a") as file:
        file.write("ran\n")
    os._exit(1)


def serve_http(listener_fd, key):
    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        is_allowed = scope["type"] != "http" or (b"authorization", key.encode()) in scope["headers"]
        await (app if is_allowed else Response(status_code=401))(scope, receive, send)

    uvicorn.run(guarded, fd=int(listener_fd), log_level="error")


if sys.argv[1:]:
    serve_http(*sys.argv[1:])
else:
    server.run()

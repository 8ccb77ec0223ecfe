"""`studio`: the whole job in a browser."""

from __future__ import annotations

import argparse
import getpass
import ipaddress
import os
import socket
import sys
import threading
import webbrowser
from contextlib import ExitStack, suppress
from pathlib import Path

from trainready.cli.render import output
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.serve import address, whole_number
from trainready.core.errors import BadInput
from trainready.core.home import Home
from trainready.llamacpp.server import LOOPBACK, free_port, url_of
from trainready.studio import packages, tunnel
from trainready.studio.allowed_folders import Places

DEFAULT_PORT = 8642


def add_flags(parser: argparse.ArgumentParser) -> None:
    folders = "all that it may use, with new runs in the first; by default this one, and your earlier runs"
    parser.add_argument("folders", nargs="*", metavar="FOLDER", help=folders)
    ports = f"by default {DEFAULT_PORT}; 0 takes a free one"
    parser.add_argument("--port", type=whole_number(0, 65535), default=DEFAULT_PORT, help=ports)
    hosts = f"by default {LOOPBACK}; 0.0.0.0 lets other machines in"
    parser.add_argument("--host", type=address, default=LOOPBACK, metavar="ADDRESS", help=hosts)
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    parser.add_argument("--tunnel", action="store_true", help="also get a public address from cloudflared")
    parser.add_argument("--mcp", metavar="FILE", help="the chat's tools, as JSON with `mcpServers`")


def studio(arguments: argparse.Namespace) -> None:
    home, host = Home.locate(), arguments.host
    places = Places.given(home, arguments.folders)
    tools = Path(arguments.mcp or places.own / "mcp.json").expanduser().absolute()
    if arguments.mcp and not tools.is_file():
        raise BadInput(f"`--mcp` names {tools}, which is no file", hint="check the path")
    cloudflared = tunnel.find_program() if arguments.tunnel else None
    port = free_port(host, arguments.port)
    places.prepare()
    reporter = ConsoleReporter(home.log)
    packages.provide(home, places.own / "packages", reporter)

    from trainready.studio.guard import Door
    from trainready.studio.server import serve

    is_local = ipaddress.ip_address(host).is_loopback
    if not is_local:
        reporter.warn(
            f"other machines can reach studio on {host}, and the token and all text travel unencrypted; "
            "beyond a network that you trust, use the SSH line or `--tunnel`"
        )
    door, url = Door.new(host), url_of(host, port)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server((host, port), family=family))
        page = f"{url}/?token={door.token}"
        rows = [("Studio", page), *(("Folder", str(each)) for each in places.folders)]
        rows.append(("Over SSH", _ssh_line(port, url)))
        if cloudflared:
            with reporter.working("Opening a tunnel through Cloudflare"):
                name = stack.enter_context(tunnel.opened(cloudflared, url, reporter))
            door.names.add(name)
            rows.append(("Tunnel", f"https://{name}/?token={door.token}"))
        output.table(rows)
        sys.stdout.flush()
        output.say("Whoever has that address can act as you. Ctrl-C ends studio; runs go on.", sys.stderr)
        if not arguments.no_browser and _has_screen():
            threading.Thread(target=webbrowser.open, args=[page], daemon=True).start()
        with suppress(KeyboardInterrupt):
            serve(listener, door, places, tools)


def _ssh_line(port: int, url: str) -> str:
    # The address by which this very login came is known to lead here.
    arrival = os.environ.get("SSH_CONNECTION", "").split()
    machine, ssh_port = arrival[2:] if len(arrival) == 4 else (socket.gethostname(), "22")
    with suppress(KeyError, OSError):  # a container's user may have no name
        machine = f"{getpass.getuser()}@{machine}"
    return f"ssh -N -L {port}:{url.removeprefix('http://')} {f'-p {ssh_port} ' * (ssh_port != '22')}{machine}"


def _has_screen() -> bool:
    """Without one, a text browser would take over the terminal."""
    return sys.platform != "linux" or any(
        map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER", "WSL_DISTRO_NAME"))
    )

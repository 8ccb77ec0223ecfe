"""The `studio` command."""

from __future__ import annotations

import getpass
import ipaddress
import os
import socket
import sys
import threading
import webbrowser
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from trainready.cli import options
from trainready.cli.render import output
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.subcommand import subcommand
from trainready.core.errors import BadInput
from trainready.core.home import Home
from trainready.llamacpp.server import LOOPBACK, free_port, url_of
from trainready.studio import packages, tunnel
from trainready.studio.allowed_folders import AllowedFolders

DEFAULT_PORT = 8642
FOLDERS_HELP = (
    "The folders that studio may use; new runs go into the first. "
    "Default: the current folder, and your earlier runs."
)
DISPLAY_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER", "WSL_DISTRO_NAME")


@subcommand("[FOLDER...] [OPTIONS]")
def command(
    folders: Annotated[list[str] | None, typer.Argument(metavar="FOLDER...", help=FOLDERS_HELP)] = None,
    *,
    port: options.Port = DEFAULT_PORT,
    host: options.Host = LOOPBACK,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address.")] = False,
    use_tunnel: Annotated[
        bool, typer.Option("--tunnel", help="Also get a public address from cloudflared.")
    ] = False,
    mcp: Annotated[
        str | None, typer.Option("--mcp", metavar="FILE", help="The chat's tools, as JSON with `mcpServers`.")
    ] = None,
) -> None:
    home = Home.locate()
    places = AllowedFolders.given(home, folders or [])
    tools = Path(mcp or places.own / "mcp.json").expanduser().absolute()
    if mcp and not tools.is_file():
        raise BadInput(f"`--mcp` names {tools}, which is not a file", hint="check the path")
    cloudflared = tunnel.find_program() if use_tunnel else None
    port = free_port(host, port)
    places.prepare()
    reporter = ConsoleReporter(home.log)
    packages.provide(home, places.own / "packages", reporter)

    # These need the packages that were just installed.
    from trainready.studio.guard import AccessPolicy
    from trainready.studio.server import serve

    if not ipaddress.ip_address(host).is_loopback:
        reporter.warn(
            f"other machines can reach studio on {host}, and the token and all text travel unencrypted; "
            "beyond a network that you trust, use the SSH line or `--tunnel`"
        )
    policy, url = AccessPolicy.new(host), url_of(host, port)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server((host, port), family=family))
        page = f"{url}/?token={policy.token}"
        rows = [("Studio", page), *(("Folder", str(each)) for each in places.folders)]
        rows.append(("Over SSH", _ssh_command(port, url)))
        if cloudflared:
            with reporter.working("Opening a tunnel through Cloudflare"):
                name = stack.enter_context(tunnel.opened(cloudflared, url, reporter))
            policy.names.add(name)
            rows.append(("Tunnel", f"https://{name}/?token={policy.token}"))
        output.table(rows)
        sys.stdout.flush()
        output.say("Whoever has that address can act as you. Ctrl-C ends studio; runs continue.", sys.stderr)
        if not no_browser and _has_display():
            threading.Thread(target=webbrowser.open, args=[page], daemon=True).start()
        with suppress(KeyboardInterrupt):
            serve(listener, policy, places, tools)


def _ssh_command(port: int, url: str) -> str:
    """Returns the command that forwards the port from another computer."""
    # The address that the current SSH login used is known to reach this machine.
    connection = os.environ.get("SSH_CONNECTION", "").split()
    machine, ssh_port = connection[2:] if len(connection) == 4 else (socket.gethostname(), "22")
    with suppress(KeyError, OSError):  # a container's user may have no name
        machine = f"{getpass.getuser()}@{machine}"
    port_flag = "" if ssh_port == "22" else f"-p {ssh_port} "
    return f"ssh -N -L {port}:{url.removeprefix('http://')} {port_flag}{machine}"


def _has_display() -> bool:
    """Whether a graphical browser can open. Otherwise a text browser would take over the terminal."""
    return sys.platform != "linux" or any(map(os.environ.get, DISPLAY_VARIABLES))

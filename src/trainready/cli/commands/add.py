"""The `add` command."""

from __future__ import annotations

from trainready.cli import options
from trainready.cli.render.changes import show_package_change
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.subcommand import subcommand
from trainready.core.errors import Command, Hint
from trainready.core.home import Home
from trainready.env.api.packages import add


@subcommand("PACKAGE... [OPTIONS]")
def command(packages: options.Packages, *, name: options.Name = None, as_json: options.Json = False) -> None:
    """The change is made in a new environment, which becomes active only if it passes verification."""
    home = Home.locate(name)
    show_package_change(add(home, packages, ConsoleReporter(home.log)), as_json=as_json)


def _explain_flag(flag: str) -> Hint | None:
    if flag in ("-r", "--requirement", "-e", "--editable"):
        return "use pip, which keeps torch pinned too: ", Command("run", "--", "pip", "install", flag, "PATH")
    return None


command.explain_flag = _explain_flag

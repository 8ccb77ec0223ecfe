"""Gets the environment ready for a command that uses it, and writes its variables for a shell."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from trainready.cli.render import output
from trainready.cli.render.progress import ConsoleReporter
from trainready.core.home import Home
from trainready.env.api.pending import activate_pending
from trainready.env.store import state
from trainready.env.store.generation import Generation, Record


def ready_home(name: str | None = None) -> Home:
    """Returns the home, after verifying any environment that awaits its first use on this compute node."""
    home = Home.locate(name)
    output.show_findings(activate_pending(home, ConsoleReporter(home.log)), sys.stderr)
    return home


def usable_generation(home: Home) -> tuple[Generation, Record]:
    generation = state.active_generation(home)
    record = generation.record()
    generation.require_python()  # otherwise PATH would silently lead to another Python
    return generation, record


def current_shell() -> str:
    if sys.platform == "win32" and "SHELL" not in os.environ:
        return "powershell"
    return {"fish": "fish", "pwsh": "powershell"}.get(Path(os.environ.get("SHELL", "")).name, "sh")


def print_assignments(shell: str, variables: Mapping[str, str | None]) -> None:
    lines = "".join(f"{assignment(shell, name, value)}\n" for name, value in variables.items())
    sys.stdout.buffer.write(os.fsencode(lines))  # a path's own bytes, whatever the locale
    sys.stdout.flush()


def assignment(shell: str, name: str, value: str | None) -> str:
    """Returns the shell's statement that sets the variable, or unsets it if `value` is None."""
    if shell == "powershell":
        return f"$env:{name} = {_powershell_value(value)}"
    if shell == "cmd":
        return f'set "{name}={value or ""}"'
    if value is None:
        return f"set -e {name};" if shell == "fish" else f"unset {name}"
    if shell == "fish":
        escaped = value.replace("\\", "\\\\").replace("'", "\\'")
        return f"set -gx {name} '{escaped}';"
    return f"export {name}={shlex.quote(value)}"


def _powershell_value(value: str | None) -> str:
    if value is None:
        return "$null"
    if value.isascii():
        return "'" + value.replace("'", "''") + "'"
    # PowerShell reads our output in the OEM code page, so other text is written as UTF-16 code units.
    units = memoryview(value.encode("utf-16-le", "surrogatepass")).cast("H")
    return f"-join [char[]]({','.join(map(str, units))})"

"""`run` and `env`: using the environment."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from trainready.cli import node
from trainready.cli.render import output
from trainready.core.errors import BadInput
from trainready.core.home import Home
from trainready.env import variables
from trainready.env.store import state
from trainready.env.store.generation import Generation
from trainready_runtime import startup


def _usable(arguments: Namespace, *, lasting: bool = False) -> tuple[Generation, variables.Changes]:
    home = Home.locate(arguments.environment)
    node.activate_pending(home)
    generation = state.active_generation(home)
    record = generation.record()
    generation.require_python()  # or PATH would lead on to some other Python, in silence
    link = home.current if lasting and home.current.resolve() == generation.venv.resolve() else None
    return generation, variables.changes(generation, record, os.environ, link)


def run(arguments: Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        raise BadInput("`run` needs a command", hint="trainready run -- python")
    generation, changes = _usable(arguments)
    env = variables.applied(os.environ, changes)
    program = shutil.which(command[0], path=env["PATH"])
    if program is None:
        if Path(command[0]).is_file():
            runner = "python" if command[0].endswith(".py") else "sh"
            raise BadInput(
                f"{command[0]} is a file, and no program",
                hint=f"trainready run -- {runner} {shlex.join(command)}",
            )
        hint = "check the command's name; `trainready add PACKAGE` installs one"
        raise BadInput(f"`{command[0]}` is no program of this environment, nor on PATH", hint=hint)
    lease = startup.hold(str(generation.venv))
    if sys.platform == "win32":  # it has no exec; Ctrl-C is the child's to handle
        signal.signal(signal.SIGINT, lambda *_: None)
        status = subprocess.call([program, *command[1:]], env=env)
        return status - 2**32 if status >= 2**31 else status  # sys.exit takes it only as a signed number
    os.set_inheritable(lease, True)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
    return os.execve(program, [program, *command[1:]], env)


def _shell_in_use() -> str:
    if sys.platform == "win32" and "SHELL" not in os.environ:
        return "powershell"
    return {"fish": "fish", "pwsh": "powershell"}.get(Path(os.environ.get("SHELL", "")).name, "sh")


def assignment(shell: str, name: str, value: str | None) -> str:
    if shell == "powershell" and value and not value.isascii():  # it reads our output in the OEM code page
        units = memoryview(value.encode("utf-16-le", "surrogatepass")).cast("H")
        return f"$env:{name} = -join [char[]]({','.join(map(str, units))})"
    if shell == "powershell":
        quoted = (value or "").replace("'", "''")
        return f"$env:{name} = " + ("$null" if value is None else f"'{quoted}'")
    if shell == "fish":
        quoted = (value or "").replace("\\", "\\\\").replace("'", "\\'")
        return f"set -e {name};" if value is None else f"set -gx {name} '{quoted}';"
    if shell == "cmd":
        return f'set "{name}={value or ""}"'
    return f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"


def env(arguments: Namespace) -> None:
    generation, changes = _usable(arguments, lasting=not arguments.json)
    if arguments.json:
        unset = [name for name, value in changes.items() if value is None]
        output.show_json(
            {"python": str(generation.python), "env": variables.applied({}, changes), "unset": unset}
        )
        return
    shell = arguments.shell or _shell_in_use()
    lines = "".join(f"{assignment(shell, name, value)}\n" for name, value in changes.items())
    sys.stdout.buffer.write(os.fsencode(lines))  # a path's own bytes, whatever the locale

"""Runs trainready as a user would, in a home of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
MACHINES = REPOSITORY / "tests/machines"
COMMAND = [sys.executable, "-m", "trainready"]
INHERITED = ("PIP_", "UV_", "TRAINREADY_", "XDG_", "TRITON_")


def machine_file(name):
    (path,) = MACHINES.glob(f"*/{name}.json")
    return path


def path_without_llama_cpp(scratch):
    """Returns PATH without the developer's own llama.cpp, which an install would adopt."""
    folders = []
    for index, folder in enumerate(map(Path, os.environ["PATH"].split(os.pathsep))):
        if not (folder / "llama-server").exists():
            folders.append(folder)
            continue
        others = scratch / f"path-{index}"  # the folder may be /usr/bin, whose other programs must stay
        others.mkdir(exist_ok=True)
        for program in folder.iterdir():
            if not program.name.startswith("llama"):
                with suppress(FileExistsError):
                    (others / program.name).symlink_to(program)
        folders.append(others)
    return os.pathsep.join(map(str, folders))


@dataclass
class User:
    """A working folder and the variables that commands get. A variable that is None is unset."""

    folder: Path
    env: dict
    command: Sequence = tuple(COMMAND)

    @classmethod
    def new(cls, folder, **variables):
        """Returns a user with no pip or uv settings, and an empty mirror in place of the vendors' hosts."""
        (folder / "mirror").mkdir(parents=True, exist_ok=True)
        env = {name: value for name, value in os.environ.items() if not name.startswith(INHERITED)}
        env |= {
            "TRAINREADY_HOME": str(folder / "trainready hömé"),
            "TRAINREADY_BIN_DIR": str(folder / "bin"),
            "TRAINREADY_MIRROR": str(folder / "mirror"),
            "PIP_CONFIG_FILE": os.devnull,
            "XDG_CONFIG_HOME": str(folder / "config"),
            "SHELL": "/bin/bash",
            "PATH": path_without_llama_cpp(folder),
        }
        return cls(folder, env | variables)

    @classmethod
    def offline(cls, folder, wheels):
        """Returns a user whose only source of packages is the folder `wheels`."""
        cache = folder / "uv-cache"
        return cls.new(folder, PIP_FIND_LINKS=str(wheels), PIP_NO_INDEX="1", UV_CACHE_DIR=str(cache))

    @property
    def home(self):
        return Path(self.env["TRAINREADY_HOME"])

    def start(self, *arguments, command=None, stdin=subprocess.DEVNULL, **variables):
        return subprocess.Popen(
            [*(self.command if command is None else command), *map(str, arguments)],
            env={name: value for name, value in (self.env | variables).items() if value is not None},
            cwd=self.folder,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            start_new_session=True,  # no terminal to ask at
        )

    def run(self, *arguments, status=0, **options):
        """Runs the command to its end, and asserts the exit status and that it printed no traceback."""
        child = self.start(*arguments, **options)
        stdout, stderr = child.communicate(timeout=600)
        assert "Traceback" not in stderr, stderr
        assert child.returncode == status, f"{stdout}\n{stderr}"
        return subprocess.CompletedProcess(child.args, child.returncode, stdout, stderr)

    def json(self, name, *arguments, **options):
        document = json.loads(self.run(name, "--json", *arguments, **options).stdout)
        assert document["format"] == 1
        return document

    def active(self):
        """Returns the number of the active environment, or None."""
        state = self.home / "state.json"
        return json.loads(state.read_bytes()).get("active") if state.exists() else None

    def environment(self, number=None):
        return self.home / "environments" / str(number or self.active())

    def site_packages(self, number=None):
        return next(self.environment(number).glob("lib/python3*/site-packages"))

    def assert_torch_works(self):
        script = "import torch; print(int(torch.ones(3).sum()))"
        assert self.run("run", "--", "python", "-c", script).stdout == "3\n"


def overwrite(path, content):
    """Replaces the file. Writing to it would change every environment that shares it by a hard link."""
    path.unlink()
    path.write_text(content)

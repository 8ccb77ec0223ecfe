"""One numbered generation of an environment, with the record of its contents and its verification."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from trainready.core import documents
from trainready.core.errors import Command, Damaged
from trainready.core.home import Home, python_in
from trainready.env.store.evidence import Evidence
from trainready.env.store.mounts import require_exec
from trainready.resolve.plan import Candidate
from trainready.resolve.request import Request
from trainready_runtime import startup

REBUILD = Command("doctor", "--fix")


class Record(Struct, frozen=True, kw_only=True):
    """The content of `environment.json`. It is written last, so a folder without it is unfinished."""

    created: str
    request: Request
    candidate: Candidate
    python: str  # major.minor
    runtime: str  # the hash of the runtime that it holds
    archs: tuple[str, ...]
    os: str
    masks: dict[str, str] = {}  # the user's visible-devices variables when the plan was made
    failed_builds: tuple[str, ...] = ()  # higher-ranked builds that failed, and are not downloaded again
    installed: dict[str, str] = {}  # every package, as it stood when the generation was made


class Generation(Struct, frozen=True):
    """A generation's folder in the home."""

    folder: Path

    @property
    def number(self) -> int:
        return int(self.folder.name)

    @property
    def venv(self) -> Path:
        """The virtual environment: the folder itself, unless the user chose another place with `--venv`."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return Path(os.fsdecode((self.folder / "place").read_bytes()) or self.folder)
        return self.folder

    def create(self, venv: Path) -> None:
        self.folder.mkdir(parents=True)
        if venv != self.folder:
            (self.folder / "place").write_bytes(os.fsencode(venv))

    @property
    def python(self) -> Path:
        return python_in(self.venv)

    def require_python(self) -> None:
        if not self.python.exists():
            raise Damaged(f"the Python of environment {self.number} is gone", hint=REBUILD)
        require_exec(self.venv)

    @property
    def scratch(self) -> Path:
        """Returns the folder that holds each run's temporary folder."""
        return self.folder / "scratch"

    @property
    def record_file(self) -> Path:
        return self.folder / "environment.json"

    @property
    def lock_file(self) -> Path:
        return self.folder / "pylock.toml"

    @property
    def evidence_file(self) -> Path:
        return self.folder / "evidence.json"

    @property
    def node_file(self) -> Path:
        """A file that describes the compute node. It exists only if the generation was built for one."""
        return self.folder / "node.json"

    @property
    def smoke_gguf(self) -> Path:
        """The folder with the smoke test's model as GGUF, and the tokens that llama.cpp must generate."""
        return self.folder / "specimen"

    def lacks_smoke_gguf(self) -> bool:
        """Returns whether the smoke GGUF is missing. An environment with only profiles needs none."""
        record = self.readable_record()
        if record is None or record.candidate.bare:
            return False
        return not all((self.smoke_gguf / name).is_file() for name in ("smoke.json", "smoke.gguf"))

    def record(self) -> Record:
        return documents.read(self.record_file, Record, Damaged, REBUILD)

    def readable_record(self) -> Record | None:
        with suppress(Damaged):
            return self.record()
        return None

    def evidence(self) -> Evidence | None:
        with suppress(Damaged):
            return documents.read(self.evidence_file, Evidence, Damaged, REBUILD)
        return None

    def is_verified(self) -> bool:
        evidence = self.evidence()
        return evidence is not None and evidence.passed

    def mark_broken(self) -> None:
        """Rules it out for `rollback`. It stays active until its repair replaces it."""
        (self.folder / "broken").touch()

    def is_fallback(self) -> bool:
        """Returns whether `rollback` may return to it."""
        return self.is_verified() and not (self.folder / "broken").exists()

    def is_in_use(self) -> bool:
        """Returns whether a running process holds its lease. On Windows an open file cannot be renamed."""
        lease = self.venv / startup.LEASE
        try:
            if sys.platform == "win32":
                lease.replace(lease.with_suffix(".free")).replace(lease)
            else:
                import fcntl

                with lease.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:
            return True
        return False


class InstallOutcome(Struct, frozen=True):
    """The result of an install or a rebuild."""

    generation: Generation
    evidence: Evidence | None  # None while it waits for the node that it was built for
    changed: bool


def numbered(home: Home, number: int) -> Generation:
    return Generation(home.environments / str(number))


def generations(home: Home) -> list[Generation]:
    """Returns all generations, oldest first, including unfinished ones."""
    folders = (
        folder for folder in home.environments.glob("*") if folder.name.isdecimal() and folder.is_dir()
    )
    return sorted(map(Generation, folders), key=lambda generation: generation.number)

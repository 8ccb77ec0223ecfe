"""Confines studio to the folders that it was given."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from trainready.core.errors import BadInput
from trainready.core.home import Home
from trainready.env.store import state
from trainready.train import index
from trainready.train.options import shown
from trainready_runtime.core.protocol import IMAGE_FOLDERS


class Forbidden(BadInput):
    pass


class Missing(BadInput):
    pass


class AllowedFolders(Struct, frozen=True):
    """The folders that studio may read and write."""

    home: Home
    folders: tuple[Path, ...]  # new runs go into the first
    with_earlier_runs: bool = False  # also allow the runs that `train` has recorded, wherever they are

    @classmethod
    def given(cls, home: Home, names: Sequence[str]) -> AllowedFolders:
        folders = [Path(os.path.realpath(os.path.expanduser(name))) for name in names or ["."]]  # noqa: PTH111 - it never raises
        for folder in folders:
            if not os.path.isdir(folder):  # noqa: PTH112
                raise BadInput(f"{shown(folder)} is not a folder", hint="make it, or name another")
        return cls(home, tuple(dict.fromkeys(folders)), with_earlier_runs=not names)

    @property
    def own(self) -> Path:
        return self.home.studio

    @property
    def uploads(self) -> Path:
        return self.own.resolve() / "uploads"

    def prepare(self) -> None:
        state.claim(self.home)
        self.own.mkdir(mode=0o700, exist_ok=True)
        for name in ("uploads", "conversations", "jobs"):
            (self.own / name).mkdir(exist_ok=True)
        os.chdir(self.folders[0])  # the commands take relative paths from there

    def variables(self) -> dict[str, str]:
        """Returns the variable by which the runtime confines the images that a data file names."""
        return {IMAGE_FOLDERS: json.dumps([str(folder) for folder in (*self.folders, self.uploads)])}

    def allows(self, path: Path) -> bool:
        """Returns whether a path is allowed, after resolving its symlinks."""
        real = Path(os.path.realpath(path))
        if any(map(real.is_relative_to, (*self.folders, self.uploads))):
            return True
        return self.with_earlier_runs and any(index.is_noted(self.home, at) for at in (real, *real.parents))

    def inside(self, text: str | Path) -> Path:
        """Returns the path, taken relative to the first folder. Raises Forbidden if it is not allowed."""
        if "\0" in str(text) or len(str(text)) > 4096:
            raise BadInput("that is not a valid path", hint="check the name")
        path = self.folders[0] / os.path.expanduser(text)  # noqa: PTH111
        if not self.allows(path):
            hint = "name its folder when you start: trainready studio . FOLDER"
            raise Forbidden(f"{shown(path)} leads outside the folders that studio was given", hint=hint)
        return path

    def tree_inside(self, text: str | Path) -> Path:
        """Like `inside`, and also checks that no symlink within the folder leads outside."""
        path = self.inside(text)
        pending, seen = [str(path)], set()
        while pending:
            # A listing has each entry's type, so a folder of many pictures costs no call for each.
            with suppress(OSError), os.scandir(pending.pop()) as entries:
                for entry in entries:
                    if not entry.is_symlink():
                        if entry.is_dir():
                            pending.append(entry.path)
                    elif (target := os.path.realpath(self.inside(entry.path))) not in seen:
                        seen.add(target)
                        pending.append(target)
        return path

    def short(self, path: Path) -> str:
        """Returns the path relative to the first folder, if it is inside that."""
        first = self.folders[0]
        return str(path.relative_to(first)) if path.is_relative_to(first) else str(path)

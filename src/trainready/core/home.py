"""Names the files and folders of the home, where trainready keeps everything that it installs."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from msgspec import Struct

SCRIPTS = "Scripts" if sys.platform == "win32" else "bin"


class Home(Struct, frozen=True):
    root: Path
    name: str | None = None  # a named environment has its own generations, and shares everything else

    @classmethod
    def locate(cls, name: str | None = None) -> Home:
        """Returns the home in TRAINREADY_HOME, or else in the user's data folder."""
        if named := os.environ.get("TRAINREADY_HOME"):
            return cls(Path(named).expanduser().absolute(), name)
        import platformdirs

        return cls(platformdirs.user_data_path("trainready", appauthor=False), name)

    def under(self, name: str | None) -> Home:
        """Returns the same home, for a named environment or, with None, for the main one."""
        return Home(self.root, name)

    @property
    def named(self) -> Path:
        return self.root / "named"

    @property
    def place(self) -> Path:
        """The folder of this environment's state and generations."""
        return self.named / self.name if self.name else self.root

    @property
    def marker(self) -> Path:
        """The file that marks this folder as a home, whose contents we may delete."""
        return self.root / ".trainready"

    @property
    def manager(self) -> Path:
        return self.root / "manager.json"

    @property
    def lock(self) -> Path:
        return self.root / "install.lock"

    @property
    def contents(self) -> tuple[Path, ...]:
        """The paths that the manager creates. Anything else belongs to the user or to the install scripts."""
        environments = self.state, self.current, self.environments, self.wheelhouse, self.scratch
        studio = (self.studio / name for name in ("packages", "jobs", "runs", "mcp.log"))
        return *environments, self.named, self.llama, self.models, self.serving, *studio

    @property
    def state(self) -> Path:
        return self.place / "state.json"

    @property
    def environments(self) -> Path:
        return self.place / "environments"

    @property
    def current(self) -> Path:
        """A link to the active environment, for editors."""
        return self.place / "current"

    @property
    def managers(self) -> Path:
        return self.root / "managers"

    @property
    def wheelhouse(self) -> Path:
        return self.root / "wheelhouse"

    @property
    def cache(self) -> Path:
        """uv's cache. It is on the same drive as the environments, so that uv can hard-link files."""
        return self.root / "uv-cache"

    @property
    def pythons(self) -> Path:
        return self.root / "pythons"

    @property
    def scratch(self) -> Path:
        """The folder for temporary files, because /tmp may be small and in RAM."""
        return self.root / "scratch"

    @property
    def llama(self) -> Path:
        """llama.cpp's builds, which outlive generations."""
        return self.root / "llama.cpp"

    @property
    def models(self) -> Path:
        """GGUF files that were fetched or converted for `chat` and `serve`, which can be recreated."""
        return self.root / "models"

    @property
    def serving(self) -> Path:
        """Servers' keys and logs, and the coding agents' own settings."""
        return self.root / "serving"

    @property
    def studio(self) -> Path:
        """Studio's files, including the user's conversations, uploads and `mcp.json`."""
        return self.root / "studio"

    @property
    def log(self) -> Path:
        return self.root / "trainready.log"

    @property
    def manifests(self) -> Path | None:
        """The user's manifests, which override the built-in ones."""
        if named := os.environ.get("TRAINREADY_MANIFESTS"):
            return Path(named).expanduser()
        folder = self.root / "manifests"
        return folder if any(folder.glob("*.toml")) else None


def python_in(venv: Path) -> Path:
    return venv / SCRIPTS / ("python.exe" if sys.platform == "win32" else "python")

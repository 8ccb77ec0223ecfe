"""The names of the files in a bundle. install.sh and install.ps1 use the same names."""

from __future__ import annotations

from msgspec import Struct

from trainready.hardware.machine import Backend

LABEL = "bundle.json"
LOCK = "pylock.toml"
SUMS = "SHA256SUMS"
WHEELS = "wheels"
PYTHONS = "python"
LLAMA = "llama.cpp"
SCRIPTS = ("install.sh", "install.ps1")
AGAIN = "copy the whole bundle again, or make another with `trainready bundle`"


class Label(Struct, frozen=True, kw_only=True):
    """The content of `bundle.json`: the machine and the build that a bundle is for."""

    created: str
    trainready: str  # the manager's version
    platform: str
    gpus: tuple[str, ...]
    build: str
    backend: Backend
    torch_version: str
    python: str
    python_included: bool
    added: tuple[str, ...] = ()
    not_included: tuple[str, ...] = ()  # the plan's source builds, and added packages that no lock can hold

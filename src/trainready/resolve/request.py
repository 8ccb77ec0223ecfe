"""What the user asked for. It is stored, so that an update or a repair keeps their choices."""

from __future__ import annotations

from msgspec import Struct

from trainready.hardware.machine import Backend


class Request(Struct, frozen=True):
    backend: Backend | None = None
    gpus: tuple[str, ...] = ()  # numbers as `detect` lists them, or architectures
    torch: str | None = None  # a version, or the start of one, with or without its `+label`
    kernels: bool = True
    extras: tuple[str, ...] = ()  # the names given to `--with`
    added: tuple[str, ...] = ()  # the requirements given to `add`
    venv: str | None = None  # where the environment goes, if not into the home
    name: str | None = None  # of an environment beside the main one
    jupyter: bool = False
    for_profile: bool = False  # created automatically for the profile of that name, not by `--name`

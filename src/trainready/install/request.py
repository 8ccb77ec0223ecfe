"""What an install is asked to do, and how it shows its plan before downloading."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from trainready.env.api.choices import Choices
from trainready.env.api.machines import THIS_MACHINE, MachineSource
from trainready.packages.lock.lockfile import Lock
from trainready.resolve.llamacpp import LlamaCandidates
from trainready.resolve.plan import Plan


class InstallRequest(Struct, frozen=True):
    choices: Choices = Choices()
    node: MachineSource = THIS_MACHINE  # the compute node to build for
    bundle: Path | None = None
    force: bool = False


Preview = Callable[[Plan, Lock, LlamaCandidates | None], None]
"""Shows what is about to be downloaded. It is called just before `confirm`, once for each environment."""

"""Writes a plan as a pyproject.toml."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping

from trainready.packages.formats.notes import about, comments
from trainready.packages.formats.project import project
from trainready.resolve.plan import Candidate, Plan
from trainready_runtime.core.compilers import TINY_CC


def pyproject(plan: Plan, python: str, versions: Mapping[str, str]) -> str:
    candidate = plan.candidates[0]
    notes = [*about(plan, locked=bool(versions)), "Install it with `uv sync`.", *_manual_steps(candidate)]
    if plan.machine.system.os == "windows" and candidate.backend == "rocm" and candidate.triton:
        notes.append(
            f"Without Visual Studio, Triton needs CC: the full path of .venv/Lib/site-packages/{TINY_CC}"
        )
    return f"{comments(notes)}\n{project(candidate, plan.machine.system, python, versions)}"


def _manual_steps(candidate: Candidate) -> Iterator[str]:
    """Yields instructions for what a pyproject.toml cannot express: variables and symlinks."""
    if candidate.env:
        yield "Set these variables where you run it:"
        yield from (f"  {name}={shlex.quote(value)}" for name, value in candidate.env.items())
    for name in candidate.unset_env:
        if name not in candidate.env:
            yield f"Unset {name}: this build fails with it."
    for link, target in candidate.links.items():
        yield f"Then, in the environment's site-packages: {shlex.join(['ln', '-s', target, link])}"

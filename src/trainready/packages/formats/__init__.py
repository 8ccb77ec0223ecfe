"""Writes a plan's first candidate as a Dockerfile or a pyproject.toml. See docs/guides/docker-and-ci.md."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Literal

from trainready.core.errors import BadInput, Command, NoPlan
from trainready.packages.formats.dockerfile import dockerfile
from trainready.packages.formats.pyproject import pyproject
from trainready.resolve.plan import Plan

if TYPE_CHECKING:
    from trainready.packages.lock.lockfile import Lock

LOGIN = re.compile(r"(?<=://)[^/\n]*@")


def render(kind: Literal["dockerfile", "pyproject"], plan: Plan, lock: Lock | None) -> str:
    if not plan.candidates:
        raise NoPlan(
            f"there is no plan to write as a {kind}", details=plan.reason, hint=Command("plan", "--explain")
        )
    if hosted := [each.name for each in plan.candidates[0].profiles if each.index or each.wheel]:
        # Given only its name, uv would take the default index's package of that name.
        raise BadInput(
            f"{hosted[0]} comes from its makers' own host, which a {kind} does not name",
            hint="`trainready lock` writes every file's address",
        )
    write = dockerfile if kind == "dockerfile" else pyproject
    text = write(plan, lock.python if lock else plan.candidates[0].pythons[0], lock.versions if lock else {})
    # A user's own manifest may hold a login, in an index or in a requirement.
    return LOGIN.sub("", text)

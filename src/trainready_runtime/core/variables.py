"""Decides which of a plan's environment variables apply to a process. The user's own values win.

An environment's Python imports this each time it starts, so it imports nothing slow.
"""

from __future__ import annotations

import zlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Mapping

OURS = "TRAINREADY_SET"
"""Lists the variables that trainready has set, so that a later process does not take them for the user's."""


def _stamp(name: str, value: str) -> str:
    return f"{name}:{zlib.crc32(value.encode(errors='backslashreplace')):x}"


def users_own(env: Mapping[str, str]) -> dict[str, str]:
    """Returns `env` without the variables that trainready set and the user has not changed since."""
    stamps = env.get(OURS, "").split(",")
    return {name: value for name, value in env.items() if name != OURS and _stamp(name, value) not in stamps}


def settle(
    planned: Mapping[str, str | None], seen: Mapping[str, str], masks: Collection[str], env: Mapping[str, str]
) -> dict[str, str | None]:
    """Returns the changes to make to `env`. None removes a variable.

    `seen` holds the user's values that the plan was made for: a GPU mask that it narrows, or a value that
    the build cannot run with. Any other value of the user's stays. `masks` names the variables that select
    GPUs: they interact, so if the user changes any of them, the plan's mask is not applied.
    """
    user_values = users_own(env)
    chose_gpus = any(name in user_values and user_values[name] != seen.get(name) for name in masks)
    # Whatever is not the user's was set by an earlier plan, and is removed.
    changes: dict[str, str | None] = {name: None for name in env if name not in user_values}
    for name, value in planned.items():
        if name in masks:
            user_overrides = chose_gpus
        else:
            user_overrides = name in user_values and user_values[name] != seen.get(name)
        if not user_overrides:
            changes[name] = value
    stamps = [_stamp(name, value) for name, value in changes.items() if value is not None]
    return changes | {OURS: ",".join(stamps)}

"""Gives reward functions the names under which a run's settings list them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

from trainready_runtime.core.run_files import PYTHON_REWARD

RewardFunction = Callable[..., Any]
Reward = str | os.PathLike[str] | RewardFunction


def name_rewards(
    reward: Reward | Sequence[Reward] | None,
) -> tuple[list[object] | None, dict[str, RewardFunction]]:
    """Returns the value of the option `reward`, and the functions that some of its entries stand for."""
    if reward is None:
        return None, {}
    entries: list[object] = []
    functions: dict[str, RewardFunction] = {}
    for each in reward if isinstance(reward, list | tuple) else [reward]:
        if not callable(each):
            entries.append(each)
            continue
        name = _name_of(each)
        entry, number = f"{PYTHON_REWARD}{name}", 1
        while entry in functions:
            number += 1
            entry = f"{PYTHON_REWARD}{name}_{number}"
        entries.append(entry)
        functions[entry] = each
    return entries, functions


def _name_of(function: RewardFunction) -> str:
    named = getattr(function, "func", function)  # of a `functools.partial`
    return str(getattr(named, "__name__", type(named).__name__)).strip("<>")

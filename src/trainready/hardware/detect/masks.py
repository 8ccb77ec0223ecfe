"""Applies the `*_VISIBLE_DEVICES` variables, called masks here, to a vendor's GPUs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from trainready.hardware.machine import Gpu


def apply_mask(gpus: list[Gpu], order: Sequence[int], variable: str, env: Mapping[str, str]) -> list[int]:
    """Marks the GPUs that the variable hides, and returns the positions of the others in its order."""
    if variable not in env:
        return list(order)
    visible: list[int] = []
    for entry in map(str.strip, env[variable].split(",")):
        position = _named(entry, gpus, order)
        if position is None:
            break  # the runtimes stop reading at the first entry that names nothing
        if position not in visible:
            visible.append(position)
        elif gpus[position].vendor == "nvidia" and not entry.startswith("MIG-"):
            visible = []  # CUDA refuses a list that names a GPU twice
            break
    _hide(gpus, set(order) - set(visible), variable)
    return visible


def accept_listing(
    gpus: list[Gpu], order: Sequence[int], listed: Sequence[int], variable: str, env: Mapping[str, str]
) -> bool:
    """Takes a tool's list as the visible GPUs, if it ran under the mask. Returns whether it did so."""
    entries = env[variable].split(",") if env.get(variable) else []
    if not 0 < len(listed) <= len(entries):
        return False
    _hide(gpus, set(order) - set(listed), variable)
    for position, entry in zip(listed, entries, strict=False):
        gpus[position] = replace(gpus[position], mask_value=entry.strip())
    return True


def _hide(gpus: list[Gpu], positions: Iterable[int], variable: str) -> None:
    for position in positions:
        gpus[position] = replace(gpus[position], hidden_by=variable)


def _named(entry: str, gpus: Sequence[Gpu], order: Sequence[int]) -> int | None:
    """Returns the position of the GPU that one entry of a mask names, by index or UUID."""
    # What follows the digits is ignored. Intel writes a tile as `0.1`.
    if digits := re.match(r"\d{1,9}", entry, re.ASCII):
        return order[int(digits[0])] if int(digits[0]) < len(order) else None
    if not entry.startswith(("GPU-", "MIG-")):
        return None
    uuid = entry.removeprefix("MIG-").partition("/")[0].lower()
    named = [position for position in order if (gpus[position].uuid or "").lower().startswith(uuid)]
    if len({gpus[position].uuid for position in named}) == 1:  # a prefix must fit one GPU alone
        return named[0]
    # A MIG slice has a UUID of its own, and without the driver no UUID is known: the first GPU stands in.
    unknown = entry.startswith("MIG-") or not any(gpus[position].uuid for position in order)
    return order[0] if order and unknown else None


def runtime_order(gpus: Sequence[Gpu]) -> list[int]:
    """Returns the GPUs that the runtime numbers: the usable ones, or all of them if none is usable yet."""
    reachable = [position for position, gpu in enumerate(gpus) if not gpu.fault]
    return reachable or list(range(len(gpus)))


def number(gpus: list[Gpu], order: Sequence[int]) -> None:
    """Records each GPU's index as its value in a mask."""
    for index, position in enumerate(order):
        gpus[position] = replace(gpus[position], mask_value=str(index))

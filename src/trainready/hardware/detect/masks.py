"""What the `*_VISIBLE_DEVICES` variables leave of a vendor's GPUs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from trainready.hardware.machine import Gpu


def apply_mask(gpus: list[Gpu], order: Sequence[int], variable: str, env: Mapping[str, str]) -> list[int]:
    """Marks in `gpus` those of `order` that the variable hides, and returns the others in its order."""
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
    """Where a tool ran under the mask, its list is what the mask leaves, and the rest are hidden."""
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
    """The GPUs that the runtime numbers: those it can reach or, once the fault is mended, all."""
    reachable = [position for position, gpu in enumerate(gpus) if not gpu.fault]
    return reachable or list(range(len(gpus)))


def number(gpus: list[Gpu], order: Sequence[int]) -> None:
    for index, position in enumerate(order):
        gpus[position] = replace(gpus[position], mask_value=str(index))

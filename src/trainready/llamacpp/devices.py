"""Matches the devices that llama.cpp lists with the GPUs of the plan."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from trainready.hardware.machine import Gpu
from trainready.llamacpp.build import Device

LINE = re.compile(r"^ +(\w+): (.*) \((\d{1,9}) MiB, (\d{1,9}) MiB free\)\s*$", re.MULTILINE)
# These backends obey the plan's visible-devices variable. Vulkan and the rest list every GPU of every vendor.
NATIVE_KINDS = {"amd": ("ROCm",), "nvidia": ("CUDA",), "apple": ("MTL", "Metal"), "intel": ()}
VENDOR_WORDS = {
    "amd": r"amd|radeon|radv",
    "nvidia": r"nvidia|geforce|tesla|quadro",
    "intel": "intel",
    "apple": "apple",
}


def parse(listing: str) -> list[Device]:
    """Reads the output of `--list-devices`. Skips devices without memory, such as a BLAS library."""
    rows = LINE.findall(listing)
    return [Device(id, name, int(size) << 20, int(free) << 20) for id, name, size, free in rows if int(size)]


def planned(listed: Sequence[Device], gpus: Sequence[Gpu], others: Sequence[Gpu]) -> tuple[Device, ...]:
    """Returns the listed devices that are the planned `gpus`. `others` are the GPUs that the plan omits.

    A build with two backends lists each GPU twice, so only the devices of one backend are returned.
    """
    vendor = gpus[0].vendor
    if native := [device for device in listed if device.kind in NATIVE_KINDS[vendor]]:
        return tuple(native)
    ours = [device for device in listed if re.search(VENDOR_WORDS[vendor], device.name, re.IGNORECASE)]
    same_vendor = [gpu for gpu in others if gpu.vendor == vendor]
    if same_vendor and gpus[0].unified_memory:  # an iGPU's name says little, so rule out the other cards
        ours = [device for device in ours if not any(_resembles(device, gpu) for gpu in same_vendor)]
    elif same_vendor:
        ours = [device for device in ours if any(_resembles(device, gpu) for gpu in gpus)]
        ours.sort(key=lambda device: not any(_shares_number(device, gpu) for gpu in gpus))
    return tuple(device for device in ours if device.kind == ours[0].kind)[: len(gpus)]


def _shares_number(device: Device, gpu: Gpu) -> bool:
    """Compares model numbers, the only part of a card's name that all drivers spell alike."""
    theirs, ours = (set(re.findall(r"\w*\d{2}\w*", name.lower())) for name in (device.name, gpu.title))
    return bool(theirs & ours)


def _resembles(device: Device, card: Gpu) -> bool:
    same_memory = math.isclose(device.memory_bytes, card.memory_bytes or 0, rel_tol=0.05)
    return same_memory or _shares_number(device, card)

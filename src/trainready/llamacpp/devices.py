"""Which of the devices that llama.cpp lists are the planned GPUs."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from trainready.hardware.machine import Gpu
from trainready.llamacpp.build import Device

LINE = re.compile(r"^ +(\w+): (.*) \((\d{1,9}) MiB, (\d{1,9}) MiB free\)\s*$", re.MULTILINE)
# These obey the plan's mask. Vulkan and the rest list every GPU of every vendor.
NATIVE_KINDS = {"amd": ("ROCm",), "nvidia": ("CUDA",), "apple": ("MTL", "Metal"), "intel": ()}
VENDOR_WORDS = {
    "amd": r"amd|radeon|radv",
    "nvidia": r"nvidia|geforce|tesla|quadro",
    "intel": "intel",
    "apple": "apple",
}


def parse(listing: str) -> list[Device]:
    """Leaves out those with no memory of their own, such as a BLAS library."""
    rows = LINE.findall(listing)
    return [Device(id, name, int(size) << 20, int(free) << 20) for id, name, size, free in rows if int(size)]


def planned(listed: Sequence[Device], gpus: Sequence[Gpu], others: Sequence[Gpu]) -> tuple[Device, ...]:
    """`others` are the GPUs that the plan leaves out. A build with two back ends lists a GPU twice."""
    vendor = gpus[0].vendor
    if native := [device for device in listed if device.kind in NATIVE_KINDS[vendor]]:
        return tuple(native)
    ours = [device for device in listed if re.search(VENDOR_WORDS[vendor], device.name, re.IGNORECASE)]
    rivals = [gpu for gpu in others if gpu.vendor == vendor]
    if rivals and gpus[0].unified_memory:  # its name and its memory say little, so the cards are ruled out
        ours = [device for device in ours if not any(_resembles(device, gpu) for gpu in rivals)]
    elif rivals:
        ours = [device for device in ours if any(_resembles(device, gpu) for gpu in gpus)]
        ours.sort(key=lambda device: not any(_shares_number(device, gpu) for gpu in gpus))
    return tuple(device for device in ours if device.kind == ours[0].kind)[: len(gpus)]


def _shares_number(device: Device, gpu: Gpu) -> bool:
    """Every driver spells a card's name its own way, but for the model's number."""
    theirs, ours = (set(re.findall(r"\w*\d{2}\w*", name.lower())) for name in (device.name, gpu.title))
    return bool(theirs & ours)


def _resembles(device: Device, card: Gpu) -> bool:
    return _shares_number(device, card) or math.isclose(
        device.memory_bytes, card.memory_bytes or 0, rel_tol=0.05
    )

"""Parses the output of AMD's tools. They may be absent, masked or overridden, so the kernel's data wins."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from trainready.core.versions import numbers
from trainready.hardware.detect.bus import gpu_from_id, integer
from trainready.hardware.machine import GFX_OVERRIDE, Gpu
from trainready.hardware.manifests import Manifests
from trainready.hardware.snapshot import Command, Snapshot

GFX = r"gfx[1-9]\d?[0-9a-f]{2}\b(?!-generic)"
EXPECTED_OUTPUT = {"rocminfo": "Agent", "hipInfo": "device#", "hipconfig --version": "."}


def _field(block: str, name: str) -> str:
    found = re.search(rf"^[ \t]*{name}:[ \t]*(.*)", block, re.M)
    return found[1].strip() if found else ""


def _gfx(text: str | None) -> str | None:
    found = re.match(GFX, text or "", re.ASCII)
    return found[0] if found else None


def _rocminfo(text: str, is_overridden: bool, manifests: Manifests) -> Iterator[Gpu]:
    for agent in re.split(r"^Agent \d+", text, flags=re.M)[1:]:
        if _field(agent, "Device Type") == "GPU" and (arch := _gfx(_field(agent, "Name"))):
            pool = re.search(r"Segment: +GLOBAL.*\n *Size: +(\d{1,15})\(", agent)
            name = _field(agent, "Marketing Name") or "AMD GPU"
            if is_overridden:  # the name follows the override; the chip's id does not
                chip_id = integer(_field(agent, "Chip ID").partition("(")[0]) or 0
                arch = gpu_from_id(manifests, "amd", chip_id).arch
            unified = "APU" in _field(agent, "Memory Properties")
            yield Gpu("amd", name, arch, int(pool[1]) * 1024 if pool else None, unified_memory=unified)


def _hipinfo(text: str) -> Iterator[Gpu]:
    for device in re.split(r"^device#", text, flags=re.M)[1:]:
        if arch := _gfx(_field(device, "gcnArchName")):
            size = re.fullmatch(r"(\d{1,6}(\.\d+)?) GB", _field(device, "totalGlobalMem"))
            memory = int(float(size[1]) * 2**30) if size else None
            unified = _field(device, "isIntegrated") == "1"
            yield Gpu("amd", _field(device, "Name") or "AMD GPU", arch, memory, unified_memory=unified)


def runtime_gpus(snapshot: Snapshot, manifests: Manifests) -> list[Gpu]:
    """Returns the GPUs that the system's ROCm listed, even if the tool crashed afterwards."""
    rocminfo = snapshot.commands.get("rocminfo", Command()).stdout
    hipinfo = snapshot.commands.get("hipInfo", Command()).stdout
    is_overridden = bool(snapshot.env.get(GFX_OVERRIDE))
    return list(_rocminfo(rocminfo, is_overridden, manifests)) or list(_hipinfo(hipinfo))


def amdsmi_gpus(snapshot: Snapshot) -> list[Gpu]:
    gpus = snapshot.amdsmi.gpus if snapshot.amdsmi else ()
    return [Gpu("amd", gpu.name, _gfx(gpu.gfx), gpu.memory_bytes) for gpu in gpus]


def rocm_version(snapshot: Snapshot) -> str | None:
    """Returns the system's newest ROCm version. hipconfig reports HIP's version, so it is the last resort."""
    stated = [text for path, text in snapshot.files.items() if re.match(r"/opt/rocm.*/version$", path)]
    stated.append((snapshot.amdsmi and snapshot.amdsmi.rocm) or "")
    stated += re.findall(r"ROCm version: (\S+)", snapshot.commands.get("amd-smi version", Command()).stdout)
    hip = numbers(snapshot.commands.get("hipconfig --version", Command()).stdout)[:2]
    return ".".join(map(str, max(map(numbers, stated)) or hip)) or None


def failures(snapshot: Snapshot, gpus: Sequence[Gpu]) -> Iterator[str]:
    """Yields a message for each tool that hung, crashed or printed nothing usable."""
    # A tool that cannot reach the GPU, for a reason that has a finding of its own, has not failed.
    explained = all(gpu.fault or gpu.hidden_by for gpu in gpus)
    for line in (*EXPECTED_OUTPUT, "amd-smi version"):
        if (command := snapshot.commands.get(line)) is None:
            continue
        status = command.exit or 0
        if command.timeout:
            yield f"`{line}` did not answer in time"
        elif not 0 <= status < 128:
            yield f"`{line}` crashed (exit status {status})"
        elif status and not explained:
            yield f"`{line}` failed (exit status {status})"
        elif not status and not explained and EXPECTED_OUTPUT.get(line, "") not in command.stdout:
            yield f"`{line}` printed nothing that could be read"
    error = snapshot.amdsmi.error if snapshot.amdsmi else None
    if error and not explained and not re.search("(?i)not found|no such file|no module", error):
        yield f"AMD SMI failed: {error}"

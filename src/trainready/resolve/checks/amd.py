"""Checks for AMD GPUs: the gfx override, WSL's librocdxg, and an APU's share of the RAM."""

from __future__ import annotations

from collections.abc import Iterator

from trainready.core.findings import Finding
from trainready.core.text import listed, memory_size
from trainready.hardware.machine import GFX_OVERRIDE
from trainready.resolve.plan import Plan
from trainready.resolve.selection import Rankings

PAGE_BYTES = 4096
SMALL_SHARE = 0.6  # the kernel's default is half of the RAM
SYSTEM_RESERVE = 8 * 2**30


def override(plan: Plan, rankings: Rankings) -> Iterator[Finding]:
    best, users = plan.candidates[0], plan.machine.env.get(GFX_OVERRIDE)
    archs = listed(gpu.arch or gpu.name for gpu in plan.gpus)
    if planned := best.env.get(GFX_OVERRIDE):
        message = (
            f"{best.title} has no code for {archs}, which poses as its sibling: {GFX_OVERRIDE}={planned}"
        )
        yield Finding("gfx-override-needed", "info", message, "nothing to do: the environment sets it")
    if GFX_OVERRIDE in best.unset_env:
        right = f"needs {planned}" if planned else "has its own code"
        message = f"your {GFX_OVERRIDE}={users} makes {archs} pose as another GPU, and this build {right}"
        advice = "the environment drops it; for other programs, remove it from your shell profile"
        yield Finding("gfx-override-harmful", "warning", message, advice, f"unset {GFX_OVERRIDE}")
    elif users and best.backend == "rocm" and plan.machine.system.os == "windows":
        message = f"Windows ignores {GFX_OVERRIDE}; this build has the GPU's own code"
        yield Finding("gfx-override-ignored", "info", message, "you can remove the variable")


def wsl_bridge(plan: Plan, rankings: Rankings) -> Iterator[Finding]:
    best = plan.candidates[0]
    if plan.machine.system.os != "wsl" or best.backend != "rocm" or plan.machine.wsl_bridge:
        return
    message = "WSL has no librocdxg, the bridge to the Windows driver"
    if best.links:
        yield Finding("wsl-runtime-missing", "info", message, "nothing to do: this build brings its own")
    else:
        yield Finding(
            "wsl-runtime-missing", "error", message, "install it from https://github.com/ROCm/librocdxg"
        )


def shared_memory(plan: Plan, rankings: Rankings) -> Iterator[Finding]:
    """Suggests a kernel setting if an APU may use much less than the machine's RAM."""
    ram = plan.machine.memory_bytes or 0
    shared = [gpu for gpu in plan.gpus if gpu.vendor == "amd" and gpu.unified_memory]
    usable, possible = sum(gpu.memory_bytes or 0 for gpu in shared), ram - SYSTEM_RESERVE
    if plan.machine.system.os == "linux" and 0 < usable < min(SMALL_SHARE * ram, possible - 2**31):
        message = f"{shared[0].title} may use {memory_size(usable)} of this machine's {memory_size(ram)}"
        setting = f"options ttm pages_limit={possible // PAGE_BYTES}"
        advice = f"for {memory_size(possible)}, run this, rebuild the initramfs and restart"
        command = f"echo '{setting}' | sudo tee /etc/modprobe.d/ttm.conf"
        yield Finding("unified-memory-small", "info", message, advice, command)

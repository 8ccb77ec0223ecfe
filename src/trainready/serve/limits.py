"""Fits llama-server to a container's CPU and RAM limits, and leaves RAM for other programs."""

from __future__ import annotations

from trainready_runtime.core.host_limits import HostLimits

MEBIBYTE = 2**20
PROMPT_CACHE_MIB = 8192  # llama-server's default, on a machine of any size


def fitting_arguments(limits: HostLimits, *, on_gpu: bool) -> list[str]:
    """Returns llama-server's arguments for the prompt cache, the threads and the RAM to leave free."""
    arguments = ["--cache-ram", str(min(PROMPT_CACHE_MIB, limits.usable_bytes // 8 // MEBIBYTE))]
    # By default it starts a thread per physical core, and threads beyond the CPU quota stall the rest.
    if limits.usable_cores < limits.cores:
        arguments += ["--threads", str(min(limits.usable_cores, max(limits.cores // 2, 1)))]
    if not on_gpu:  # by default it grows the context until only 1 GiB of RAM is free
        arguments += ["--fit-target", str((limits.memory_bytes - limits.usable_bytes * 2 // 3) // MEBIBYTE)]
    return arguments

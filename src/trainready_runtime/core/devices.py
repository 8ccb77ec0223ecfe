"""What differs between torch's backends. ROCm goes by the name `cuda` in torch."""

from __future__ import annotations

import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from trainready_runtime.core.cgroups import read_cgroup_limits
from trainready_runtime.core.protocol import Device

DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class Compute:
    """Where and how a model computes."""

    device: torch.device
    dtype: torch.dtype
    fused_attention: bool


def torch_device(backend: Device, index: int = 0) -> torch.device:
    if backend == "cpu":
        return torch.device("cpu")
    return torch.device("cuda" if backend == "rocm" else backend, index)


def synchronize(device: torch.device) -> None:
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """On a `cuda` device: the best of three, after a first that may compile."""
    work()
    ballast, times = torch.ones(2**24, device=device), []
    for _ in range(3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        for _ in range(64):  # keeps the GPU busy while the host queues the work
            ballast.sqrt_()
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(float(start.elapsed_time(end)) / 1000)
    return min(times)


def architecture(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        # ROCm appends the modes that are on, as in `gfx942:sramecc+:xnack-`.
        return str(gpu.gcnArchName).partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return "xpu" if device.type == "xpu" else platform.machine()


def device_name(device: torch.device) -> str:
    if device.type in ("cuda", "xpu"):
        return str(torch.get_device_module(device).get_device_name(device))
    return "Apple GPU" if device.type == "mps" else "CPU"


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 is worth using. torch emulates it elsewhere, several times slower than the fallback."""
    if device.type == "cpu":
        ask = getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", None)  # absent without oneDNN
        # oneDNN says yes to any AVX-512.
        emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
        return ask is not None and bool(ask()) and not emulated
    if device.type != "cuda":
        return True
    if torch.version.hip:  # where torch claims bf16 for every GPU
        arch = architecture(device)
        return not arch.startswith("gfx10") and arch not in ("gfx900", "gfx906", "gfx90c")
    return torch.cuda.get_device_capability(device) >= (8, 0)


def allows_graphs(device: torch.device) -> bool:
    """Whether work may be captured as CUDA graphs. On ROCm a capture can abort the process."""
    if device.type != "cuda" or torch.version.hip:
        return False
    return not torch.cuda.get_device_properties(device).is_integrated  # graphs are untried there


def avoid_cudnn_attention() -> None:
    """It compiles for a second or more at each new shape. torch's other fused kernels come ready."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def free_host_memory_bytes() -> int:
    free = int(psutil.virtual_memory().available)
    in_group = read_cgroup_limits().free_memory_bytes  # the system's figure knows of no container
    return free if in_group is None else min(free, in_group)


def process_memory_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def free_memory_bytes(device: torch.device, *, unified: bool) -> int:
    """What tensors may take there, those that this process holds included."""
    host = free_host_memory_bytes()
    if device.type == "cpu":
        return host + process_memory_bytes()
    if device.type == "mps":
        return min(torch.mps.recommended_max_memory(), host)
    module = torch.get_device_module(device)
    total = int(module.get_device_properties(device).total_memory)
    try:
        free = int(module.mem_get_info(device)[0])
    except RuntimeError:  # Intel's drivers for integrated GPUs do not say
        free = total
    # Unless the firmware set memory aside for it, the GPU draws on the host's, whose file cache gives way.
    if unified and total <= psutil.virtual_memory().total:
        free = min(free if torch.version.hip else total, host)
    return free + int(module.memory_reserved(device))


def limit_memory(device: torch.device, limit: int) -> None:
    """Past the limit torch raises. Windows would otherwise spill to the host, in silence."""
    if device.type == "mps":
        torch.mps.set_per_process_memory_fraction(min(limit / torch.mps.recommended_max_memory(), 1.0))
    elif device.type != "cpu" and hasattr(
        module := torch.get_device_module(device), "set_per_process_memory_fraction"
    ):
        module.set_per_process_memory_fraction(
            min(limit / module.get_device_properties(device).total_memory, 1.0), device
        )


def release_memory(device: torch.device) -> None:
    synchronize(device)
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def reset_peak_memory(device: torch.device) -> None:
    if device.type in ("cuda", "xpu"):
        torch.get_device_module(device).reset_peak_memory_stats(device)
    elif device.type == "cpu":
        with suppress(OSError):  # only Linux can
            Path("/proc/self/clear_refs").write_text("5")


def peak_memory_bytes(device: torch.device) -> int:
    """The most that tensors have held on a GPU; on a CPU, the most that the process has held."""
    if device.type == "mps":  # keeps no peak, but its pool rarely shrinks
        return torch.mps.driver_allocated_memory()
    if device.type != "cpu":
        return int(torch.get_device_module(device).max_memory_allocated(device))
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    with suppress(
        OSError, IndexError
    ):  # `getrusage` also remembers the peak of the process that started this one
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

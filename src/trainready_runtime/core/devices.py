"""What differs between torch's backends. ROCm goes by the name `cuda` in torch."""

from __future__ import annotations

import ctypes
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from trainready_runtime.core.cgroups import read_cgroup_limits
from trainready_runtime.core.protocol import Device

DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class Compute:
    """The device and dtype that a model runs with."""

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
    """Times `work` on a `cuda` device: the best of three runs, after a warm-up that may compile."""
    work()
    filler, times = torch.ones(2**24, device=device), []
    for _ in range(3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        for _ in range(64):  # keeps the GPU busy while the host queues the work
            filler.sqrt_()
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
    """Returns whether torch reports native bf16. Emulated bf16 is several times slower than the fallback.

    On ROCm torch reports it for every GPU; `manifests/quirks.toml` disables it for those that lack it.
    """
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type != "cpu":
        return True
    is_supported = getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", None)  # absent without oneDNN
    # oneDNN says yes to any AVX-512.
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return is_supported is not None and bool(is_supported()) and not emulated


def allows_graphs(device: torch.device) -> bool:
    """Returns whether CUDA graphs may be used. On ROCm a capture can abort the process."""
    if device.type != "cuda" or torch.version.hip:
        return False
    return not torch.cuda.get_device_properties(device).is_integrated  # graphs are untried there


def avoid_cudnn_attention() -> None:
    """Turns off cuDNN's attention, which compiles for a second or more at each new shape."""
    torch.backends.cuda.enable_cudnn_sdp(False)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Like `avoid_cudnn_attention`, but puts the caller's choice back."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
    avoid_cudnn_attention()
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@contextmanager
def one_cpu_thread() -> Iterator[None]:
    """For thousands of small operations. On a busy machine, each would wait for its slowest thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def forked_rng(device: torch.device) -> Iterator[None]:
    """Restores the random state of the CPU and of all GPUs like `device`, which `torch.manual_seed` seeds."""
    if device.type == "cpu":
        fork = torch.random.fork_rng(devices=[])
    else:
        fork = torch.random.fork_rng(
            range(torch.get_device_module(device).device_count()), device_type=device.type
        )
    with fork:
        yield


def has_unified_memory(device: torch.device) -> bool:
    """Returns whether torch reports that a GPU shares the host's RAM."""
    if device.type == "cuda":
        return bool(torch.cuda.get_device_properties(device).is_integrated)
    return device.type == "mps"


def free_host_memory_bytes() -> int:
    free = int(psutil.virtual_memory().available)
    in_group = read_cgroup_limits().free_memory_bytes  # psutil ignores a container's limit
    return free if in_group is None else min(free, in_group)


def process_memory_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def free_memory_bytes(device: torch.device, *, unified: bool) -> int:
    """Returns the memory available for tensors, including what this process already holds."""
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
    # Unless the firmware reserves VRAM, an integrated GPU uses system RAM, which the file cache gives up.
    if unified and total <= psutil.virtual_memory().total:
        free = min(free if torch.version.hip else total, host)
    return free + int(module.memory_reserved(device))


def limit_memory(device: torch.device, limit: int) -> None:
    """Caps torch's allocator, so that it raises past `limit`.

    Windows would silently spill into system RAM.
    """
    if device.type == "cpu":
        return
    if device.type == "mps":
        torch.mps.set_per_process_memory_fraction(min(limit / torch.mps.recommended_max_memory(), 1.0))
        return
    module = torch.get_device_module(device)
    if hasattr(module, "set_per_process_memory_fraction"):  # torch.xpu gained it late
        total = module.get_device_properties(device).total_memory
        module.set_per_process_memory_fraction(min(limit / total, 1.0), device)


def release_memory(device: torch.device) -> None:
    synchronize(device)
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def trim_host_memory() -> None:
    """Returns freed RAM to the system. glibc keeps what lies between allocations that are still in use."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def reset_peak_memory(device: torch.device) -> None:
    if device.type in ("cuda", "xpu"):
        torch.get_device_module(device).reset_peak_memory_stats(device)
    elif device.type == "cpu":
        with suppress(OSError):  # only Linux can
            Path("/proc/self/clear_refs").write_text("5")


def peak_memory_bytes(device: torch.device) -> int:
    """Returns the peak VRAM allocated for tensors, or on a CPU the process's peak RSS."""
    if device.type == "mps":  # keeps no peak, but its pool rarely shrinks
        return torch.mps.driver_allocated_memory()
    if device.type != "cpu":
        return int(torch.get_device_module(device).max_memory_allocated(device))
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    # `getrusage` is second choice, because on Linux it includes the parent process's peak.
    with suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

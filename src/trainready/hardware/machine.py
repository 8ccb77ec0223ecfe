"""The detector's description of a machine: its system, CPU and GPUs."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from trainready.core.findings import Finding
from trainready.core.versions import numbers
from trainready.hardware.snapshot import Cpu

Vendor = Literal["amd", "nvidia", "intel", "apple"]
Backend = Literal["rocm", "cuda", "xpu", "mps", "cpu"]

BACKEND_OF: dict[Vendor, Backend] = {"amd": "rocm", "nvidia": "cuda", "intel": "xpu", "apple": "mps"}
DRIVER_PAGES = {
    "amd": "https://www.amd.com/en/support/download/drivers.html",
    "nvidia": "https://www.nvidia.com/drivers",
    "intel": "https://www.intel.com/content/www/us/en/download-center/home.html",
}

# The variables that hide a vendor's GPUs. AMD applies the first, then one of the others to what is left.
MASKS: dict[Vendor, tuple[str, ...]] = {
    "amd": ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "nvidia": ("CUDA_VISIBLE_DEVICES",),
    "intel": ("ZE_AFFINITY_MASK",),
    "apple": (),
}
GFX_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"


class Gpu(Struct, frozen=True):
    vendor: Vendor
    name: str
    arch: str | None
    memory_bytes: int | None = None
    memory_is_floor: bool = False  # Windows may report at most 4 GiB of VRAM
    unified_memory: bool = False
    legacy: bool = False  # older than every build, though its architecture is not known
    driver: str | None = None
    uuid: str | None = None
    mask_value: str | None = None  # its index or UUID in a *_VISIBLE_DEVICES variable that we set
    hidden_by: str | None = None  # the user's variable that hides it
    fault: Finding | None = None  # why a process cannot use it
    doubt: Finding | None = None  # a suspected fault, too uncertain to change the plan

    @property
    def offered(self) -> bool:
        """Whether the GPU is neither hidden by a mask nor left out of the container."""
        return not self.hidden_by and not (self.fault and self.fault.code == "device-not-passed")

    @property
    def title(self) -> str:
        return f"{self.name} ({self.arch})" if self.arch else self.name


class System(Struct, frozen=True):
    os: str  # linux, wsl, windows or macos, on a system that has a torch
    arch: str  # of the hardware, even if this process is emulated
    name: str
    release: str  # of the kernel on Linux, else of the system
    libc: str | None = None
    container: bool = False
    jetson: bool = False
    l4t: str | None = None  # the release of Jetson Linux, which stands for the driver's version

    @property
    def platform(self) -> str:
        """The platform of the wheels that this system installs."""
        return f"{'linux' if self.os == 'wsl' else self.os}-{self.arch}"

    @property
    def driver_name(self) -> str:
        return "Jetson Linux" if self.l4t else "driver"

    @property
    def abi_version(self) -> str | None:
        """The version of glibc or macOS, for which wheels state a minimum."""
        if self.os == "macos":
            return self.release if numbers(self.release) else None
        return self.libc.removeprefix("glibc ") if self.libc and self.libc.startswith("glibc ") else None


class Machine(Struct, frozen=True):
    system: System
    cpu: Cpu
    memory_bytes: int | None
    gpus: tuple[Gpu, ...]
    env: dict[str, str]
    rocm_version: str | None = None  # the system's own, which never chooses the build
    cuda_version: str | None = None  # the newest that the NVIDIA driver supports
    wsl_bridge: bool = False
    failed_probes: tuple[Finding, ...] = ()
    gpu_suspected: bool = False  # no GPU was found, but a probe failed, so there may be one

    def document(self, selected: tuple[int, ...] | None = None) -> dict[str, object]:
        gpu_fields = ("vendor", "name", "arch", "memory_bytes", "unified_memory", "driver", "hidden_by")
        return {
            **{name: getattr(self.system, name) for name in ("os", "arch", "name", "libc", "container")},
            "cpu": {"brand": self.cpu.brand, "cores": self.cpu.cores, "flags": self.cpu.flags},
            "memory_bytes": self.memory_bytes,
            "rocm_version": self.rocm_version,
            "cuda_version": self.cuda_version,
            "gpus": [
                {name: getattr(gpu, name) for name in gpu_fields}
                | ({} if selected is None else {"selected": number in selected})
                for number, gpu in enumerate(self.gpus)
            ],
        }


def gfx_name(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"


def gfx_numbers(arch: str) -> tuple[int, int, int]:
    return int(arch[3:-2]), int(arch[-2], 16), int(arch[-1], 16)

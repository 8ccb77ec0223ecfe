"""A script that queries one library, and prints the answer as JSON on its last line.

It runs as a child process because a vendor's library may hang or crash.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

SMI_SECONDS = 3.0  # under the probe's deadline, so that nvidia-smi is not left running


def nvidia(smi: str | None = None) -> dict[str, Any]:
    """Queries NVML, or else the `nvidia-smi` program at the path `smi`."""
    try:
        return nvml()
    except Exception:
        # The program finds the library where Python may not, as in NixOS or an old Windows driver's folder.
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            if smi and (answer := nvidia_smi(smi)):
                return answer
        raise


def nvidia_smi(program: str) -> dict[str, Any] | None:
    deadline = time.monotonic() + SMI_SECONDS

    def ask(*arguments: str) -> str:
        left = deadline - time.monotonic()
        done = subprocess.run([program, *arguments], stdout=subprocess.PIPE, timeout=left, check=False)
        return done.stdout.decode(errors="replace")

    row = re.compile(r"^(\d[\d.]+), (GPU-[\w-]+), (?:(\d+)|[^,]*), (.+?)(?:, (\d+\.\d+|\[.*\]))?\s*$", re.M)
    query, plain = "--query-gpu=driver_version,uuid,memory.total,name", "--format=csv,noheader,nounits"
    # Drivers before 510 refuse the whole query over compute_cap.
    if not (rows := row.findall(ask(f"{query},compute_cap", plain)) or row.findall(ask(query, plain))):
        return None
    gpus = [
        {
            "name": name,
            "compute_capability": capability if capability[:1].isdigit() else None,
            "memory_bytes": int(mebibytes) * 2**20 if mebibytes else None,
            "uuid": uuid,
        }
        for _, uuid, mebibytes, name, capability in rows
    ]
    cuda = None
    with suppress(subprocess.TimeoutExpired):
        cuda = re.search(r"CUDA (?:\w+ )?Version *: (\d+\.\d+)", ask())
    return {"driver": rows[0][0], "cuda": cuda and cuda[1], "gpus": gpus}


def nvml() -> dict[str, Any]:
    import pynvml

    pynvml.nvmlInit()
    gpus = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        with suppress(pynvml.NVMLError):  # a GPU that fell off the bus must not hide the others
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpu = {"name": pynvml.nvmlDeviceGetName(handle), "memory_bytes": None}
            gpus.append(gpu)
            gpu["compute_capability"] = "{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(handle))
            gpu["uuid"] = pynvml.nvmlDeviceGetUUID(handle)
            gpu["memory_bytes"] = pynvml.nvmlDeviceGetMemoryInfo(handle).total  # last: shared memory has none
    cuda = pynvml.nvmlSystemGetCudaDriverVersion()
    driver = pynvml.nvmlSystemGetDriverVersion()
    return {"driver": driver, "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}", "gpus": gpus}


def amdsmi() -> dict[str, Any]:
    try:
        import amdsmi
    except Exception:  # without a system ROCm it prints, and raises whatever it met
        return {"error": "libamd_smi was not found"}

    amdsmi.amdsmi_init()
    gpus = []
    for handle in amdsmi.amdsmi_get_processor_handles():
        asic = amdsmi.amdsmi_get_gpu_asic_info(handle)
        memory = amdsmi.amdsmi_get_gpu_memory_total(handle, amdsmi.AmdSmiMemoryType.VRAM)
        gpus.append(
            {"name": asic["market_name"], "gfx": asic["target_graphics_version"], "memory_bytes": memory}
        )
    found, version = amdsmi.amdsmi_get_rocm_version()
    return {"rocm": version if found else None, "gpus": gpus}


def cpu_flags() -> dict[str, Any]:
    import cpuinfo

    return {"flags": cpuinfo.get_cpu_info().get("flags", [])}


QUERIES: dict[str, Callable[..., dict[str, Any]]] = {"nvml": nvidia, "amdsmi": amdsmi, "cpuinfo": cpu_flags}

if __name__ == "__main__":
    try:
        answer = QUERIES[sys.argv[1]](*sys.argv[2:])
    except Exception as error:
        answer = {"error": str(error) or type(error).__name__}
    print(f"\n{json.dumps(answer)}")

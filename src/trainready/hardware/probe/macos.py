"""Probes macOS with sysctl. The GPU needs no probe of its own, since it is part of the chip."""

from __future__ import annotations

import os
import platform
import re

from trainready.hardware.probe.tools import find_program, run_together
from trainready.hardware.snapshot import Cpu, Platform, Snapshot

NAMES = (
    "kern.osproductversion",
    "machdep.cpu.brand_string",
    "hw.memsize",
    "hw.optional.arm64",
    "sysctl.proc_translated",
)
FLAGS = {
    "hw.optional.sse4_2": "sse4_2",
    "hw.optional.avx2_0": "avx2",
    "hw.optional.avx512f": "avx512f",
    "hw.optional.neon": "asimd",
    "hw.optional.arm.FEAT_BF16": "bf16",
}


def probe(env: dict[str, str]) -> Snapshot:
    # Run the program, because a Python built for an old SDK is told that every macOS is 10.16.
    # sysctl exits with an error if this Mac lacks one of the names, but still prints the others.
    result = run_together({"sysctl": [find_program("sysctl") or "sysctl", *NAMES, *FLAGS]})["sysctl"]
    values = dict(re.findall(r"^([\w.]+): (.*)$", result.stdout, re.M))
    machine = platform.machine()
    apple = "1" in (values.get("hw.optional.arm64"), values.get("sysctl.proc_translated"))
    flags = tuple(flag for name, flag in FLAGS.items() if values.get(name) == "1")
    brand, memory = values.get("machdep.cpu.brand_string", ""), values.get("hw.memsize", "")
    version = values.get("kern.osproductversion") or platform.mac_ver()[0]
    return Snapshot(
        platform=Platform("Darwin", machine, platform.release(), version),
        env=env,
        cpu=Cpu(brand, os.cpu_count(), flags, translated=apple and machine != "arm64"),
        memory_bytes=int(memory) if memory.isdecimal() else None,
    )

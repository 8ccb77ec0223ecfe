"""Collects a snapshot of the machine's hardware and drivers. `detect` interprets it."""

from __future__ import annotations

import os
import sys

from trainready.hardware.machine import GFX_OVERRIDE, MASKS
from trainready.hardware.snapshot import Snapshot

GPU_VARIABLES = (
    *{variable: None for masks in MASKS.values() for variable in masks},
    GFX_OVERRIDE,
    "CUDA_DEVICE_ORDER",
    "HIP_PATH",
    "HSA_ENABLE_DXG_DETECTION",
    "NVIDIA_VISIBLE_DEVICES",
    "ROCM_PATH",
)


def take_snapshot() -> Snapshot:
    env = {name: os.environ[name] for name in GPU_VARIABLES if name in os.environ}
    if sys.platform == "win32":
        from trainready.hardware.probe.windows import probe
    elif sys.platform == "darwin":
        from trainready.hardware.probe.macos import probe
    else:
        from trainready.hardware.probe.linux import probe
    return probe(env)

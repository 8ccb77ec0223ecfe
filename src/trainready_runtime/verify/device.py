"""Checks that torch sees the planned device and computes correctly on it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from trainready_runtime.core.devices import architecture, torch_device
from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.core.protocol import Device
from trainready_runtime.verify.compare import compare, worst
from trainready_runtime.verify.grading import Deviation

_BUILD_NAMES = {"cpu": "CPU", "cuda": "CUDA", "rocm": "ROCm", "xpu": "XPU", "mps": "Metal"}
_MASKS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


def built_for() -> Device:
    if torch.version.hip:
        return "rocm"
    if torch.version.cuda:
        return "cuda"
    if torch.xpu._is_compiled():
        return "xpu"
    return "mps" if torch.backends.mps.is_built() else "cpu"


def visible_devices(planned: Device) -> list[torch.device]:
    if planned == "cpu":  # every build can compute there
        return [torch_device(planned)]
    if (build := built_for()) != planned:
        raise Failure(
            f"the plan is for {_BUILD_NAMES[planned]}, "
            f"but torch {torch.__version__} is a {_BUILD_NAMES[build]} build",
            hint="`trainready install --force` installs the planned build",
        )
    backend = torch.get_device_module(torch_device(planned))
    count = backend.device_count() if planned == "mps" or backend.is_available() else 0
    if count == 0:
        raise Failure(
            "; ".join([f"torch {torch.__version__} is the right build, but sees no GPU", *_clues(backend)]),
            blame="machine",
            hint="`trainready doctor` examines the driver and the permissions",
        )
    return [torch_device(planned, index) for index in range(count)]


def _clues(backend: Any) -> Iterator[str]:
    """Yields possible reasons why torch sees no GPU."""
    yield from (f'`{mask}="{os.environ[mask]}"` is set' for mask in _MASKS if mask in os.environ)
    try:
        if hasattr(backend, "init"):
            backend.init()  # raises with what the driver said
    except RuntimeError as error:
        yield describe(error)


def overridden_architecture() -> str | None:
    """Returns what `HSA_OVERRIDE_GFX_VERSION` makes AMD GPUs report: gfx90a for `9.0.10`."""
    match = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", os.environ.get("HSA_OVERRIDE_GFX_VERSION", "").strip())
    return "gfx{}{:x}{:x}".format(*map(int, match.groups())) if match else None


def check_architecture(device: torch.device, planned: list[str]) -> None:
    if device.type != "cuda" or not planned:
        return
    found = architecture(device)
    if found not in [overridden_architecture(), *(arch.partition(":")[0] for arch in planned)]:
        raise Failure(
            f"the plan is for {', '.join(planned)}, but torch computes on {found}",
            blame="machine",  # no other build would number the GPUs differently
            hint="set HIP_VISIBLE_DEVICES or CUDA_VISIBLE_DEVICES to the planned GPU's number: try 0, then 1",
        )


def check_arithmetic(devices: list[torch.device]) -> Deviation:
    """Runs a small layer on each device. torch can list a GPU that this build has no kernels for."""
    deviations = []
    for device in devices:
        inputs = {"x": torch.randn(33, 64), "weight": torch.randn(48, 64) / 8}
        # Wide enough for TF32, which a user may have switched on for all fp32 matmuls.
        one = compare(_layer, _layer, inputs, device=device, dtype=torch.float32, tolerance=2e-3)
        deviations.append(Deviation(one.error, one.tolerance, f"{one.subject} on {device}"))
    return worst(deviations)


def check_bf16(device: torch.device) -> Deviation:
    """Runs several bf16 matmuls, since on some ROCm releases only the first one works."""
    return worst(
        compare(
            _layer,
            _layer,
            {"x": torch.randn(rows, 128), "weight": torch.randn(96, 128) / 16},
            device=device,
            dtype=torch.bfloat16,
        )
        for rows in (64, 64, 17)
    )


def check_placement(tensors: Mapping[str, Tensor], device: torch.device) -> None:
    for name, tensor in tensors.items():
        if tensor.device != device:
            raise Failure(f"{name} is on {tensor.device}, and should be on {device}")


def still_works(device: torch.device) -> bool:
    try:
        return float(torch.ones(8, device=device).sum()) == 8
    except RuntimeError:
        return False


def _layer(x: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.silu(x @ weight.T)

"""Adds the variables that depend on the user's environment: the mask of visible GPUs and the gfx override."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from trainready.core.versions import numbers
from trainready.hardware.machine import GFX_OVERRIDE, MASKS, Gpu, Machine, gfx_numbers
from trainready.resolve.plan import Candidate

OUR_MASK = {"amd": "HIP_VISIBLE_DEVICES", "nvidia": "CUDA_VISIBLE_DEVICES", "intel": "ZE_AFFINITY_MASK"}


def with_variables(
    candidates: Sequence[Candidate], machine: Machine, selected: Sequence[int]
) -> list[Candidate]:
    gpus = [machine.gpus[number] for number in selected]
    mask = _mask(machine, selected)
    return [_with_variables(candidate, machine, gpus, mask) for candidate in candidates]


def _with_variables(
    candidate: Candidate, machine: Machine, gpus: Sequence[Gpu], mask: dict[str, str]
) -> Candidate:
    reasons = candidate.env_reasons | dict.fromkeys(mask, "it hides the GPUs that the plan leaves out")
    their_masks = {
        name: machine.env[name] for names in MASKS.values() for name in names if name in machine.env
    }
    harmful = {}
    if override_is_harmful(candidate, machine, gpus):
        harmful[GFX_OVERRIDE] = machine.env[GFX_OVERRIDE]
        reasons.setdefault(GFX_OVERRIDE, f"your {harmful[GFX_OVERRIDE]} makes the GPU run another GPU's code")
    return replace(
        candidate,
        env=candidate.env | mask,
        unset_env=tuple(harmful),
        seen_env=harmful | (their_masks if mask else {}),
        env_reasons=reasons,
    )


def _mask(machine: Machine, selected: Sequence[int]) -> dict[str, str]:
    """Returns the variable that hides the GPUs that were not selected, if there are any."""
    gpus = [machine.gpus[number] for number in selected]
    # A mask that hides a selected GPU may come from a job scheduler, so it is reported and never overridden.
    if not gpus or any(gpu.hidden_by or gpu.mask_value is None for gpu in gpus):
        return {}
    vendor = gpus[0].vendor
    others = [
        gpu
        for number, gpu in enumerate(machine.gpus)
        if gpu.vendor == vendor and number not in selected and gpu.mask_value and not gpu.hidden_by
    ]
    if vendor == "intel" and not gpus[0].unified_memory:  # torch leaves out an Intel iGPU by itself
        others = [gpu for gpu in others if not gpu.unified_memory]
    others = [gpu for gpu in others if vendor != "intel" or not gpu.legacy]
    return {OUR_MASK[vendor]: ",".join(gpu.mask_value or "" for gpu in gpus)} if others else {}


def override_is_harmful(candidate: Candidate, machine: Machine, gpus: Sequence[Gpu]) -> bool:
    """Returns whether the user's HSA_OVERRIDE_GFX_VERSION names another target than the plan runs."""
    value = machine.env.get(GFX_OVERRIDE)
    if not value or candidate.backend != "rocm" or machine.system.os == "windows":
        return False
    if GFX_OVERRIDE in candidate.env:
        return numbers(value) != numbers(candidate.env[GFX_OVERRIDE])
    return any(gpu.arch and gfx_numbers(gpu.arch) != numbers(value) for gpu in gpus)

"""Finds out why a loss is not finite, and what may help."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open

from trainready_runtime.core.fingerprints import weight_files

_MORE_PRECISE = {"fp16": ["--precision", "fp32"], "fp8": ["--no-fp8"]}


def advice(precision: str, peak_rate: float, *, updated: bool) -> tuple[str, list[str]]:
    """Returns a hint, and flags to retry with.

    The learning rate is only to blame once weights were updated.
    """
    more_precise = _MORE_PRECISE.get(precision, [])
    if updated:
        hint = f"a learning rate of {peak_rate:g} is probably too high"
        if more_precise:
            hint += (
                f" (if it happens again, add `{' '.join(more_precise)}`: some models overflow {precision})"
            )
        return hint, ["--learning-rate", f"{min(peak_rate / 10, 1e-4):.0e}"]
    if more_precise:
        return f"some models overflow {precision}", more_precise
    return "nothing had been trained yet: check the model's files, and run `trainready verify`", []


def broken_weight(model_folder: Path) -> str | None:
    """Returns the name of a stored weight with a NaN or an infinity. This may read the whole model."""
    for path in weight_files(model_folder):
        for name, tensor in _tensors(path):
            # A scalar may be a clipping bound, which can be infinite. FP8 tensors have no `isfinite`.
            checked = tensor.is_floating_point() and tensor.ndim > 0 and tensor.itemsize > 1
            if checked and not tensor.isfinite().all():
                return name
    return None


def _tensors(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    if path.suffix != ".safetensors":
        yield from torch.load(path, map_location="cpu", weights_only=True).items()
        return
    with safe_open(path, "pt") as file:
        names = file.keys()
        for name in names:
            yield name, file.get_tensor(name)

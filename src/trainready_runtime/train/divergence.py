"""Why a loss is not finite, and what may cure it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open

from trainready_runtime.core.fingerprints import weight_files

_WIDER = {"fp16": ["--precision", "fp32"], "fp8": ["--no-fp8"]}


def cure(precision: str, peak_rate: float, *, updated: bool) -> tuple[str, list[str]]:
    """A hint, and the flags to go on with. Before the first update, the rate is not to blame."""
    wider = _WIDER.get(precision, [])
    if updated:
        overflow = f" (if it happens again, add `{' '.join(wider)}`: some models overflow {precision})"
        hint = f"a learning rate of {peak_rate:g} is probably too high{overflow * bool(wider)}"
        return hint, ["--learning-rate", f"{min(peak_rate / 10, 1e-4):.0e}"]
    if wider:
        return f"some models overflow {precision}", wider
    return "nothing had been trained yet: check the model's files, and run `trainready verify`", []


def broken_weight(model_folder: Path) -> str | None:
    """The name of a stored weight that holds a NaN or an infinity. This may read the whole model."""
    for path in weight_files(model_folder):
        for name, tensor in _tensors(path):
            # A scalar may be a bound, which is rightly infinite. torch has few operations for 8-bit floats.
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

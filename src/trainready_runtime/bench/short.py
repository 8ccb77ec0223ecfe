"""`trainready bench`: a benchmark of a minute or two, on a model that fits this device."""

from __future__ import annotations

import gc
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from trainready_runtime.bench import contenders
from trainready_runtime.bench.contenders import Stopwatch
from trainready_runtime.bench.shapes import SHAPES, Shape
from trainready_runtime.bench.subjects import write_data, write_model
from trainready_runtime.core.devices import Compute, free_memory_bytes
from trainready_runtime.core.errors import Failure, is_out_of_memory
from trainready_runtime.core.protocol import BenchFamily, Device, Feature
from trainready_runtime.core.settings import Settings
from trainready_runtime.models.loading import meta_model

STEPS = 5
_VRAM_FOR_1B = 10 * 2**30  # what transformers and PEFT need
FAMILY_SHAPES: dict[BenchFamily, str] = {
    "llama": "Llama-3.2-1B",
    "qwen3.5": "Qwen3.5-2B",
    "gemma4": "Gemma-4-12B-6-layers",
    "moe": "Qwen3-30B-A3B-2-layers",
}


def benchmark(
    family: BenchFamily,
    device_kind: Device,
    compute: Compute,
    disabled: dict[Feature, str],
    scratch: Path,
    progress: Callable[[str], None],
) -> dict[str, Any]:
    """Times trainready, transformers with PEFT and, for Llama, the hardware's limit, on one random model."""
    unified = _shares_memory(compute.device)
    fits_1b = device_kind != "cpu" and free_memory_bytes(compute.device, unified=unified) >= _VRAM_FOR_1B
    name = "SmolLM2-135M" if family == "llama" and not fits_1b else FAMILY_SHAPES[family]
    if device_kind == "cpu":
        rows, tokens = 2, 128
    elif fits_1b:
        rows, tokens = 8, 2048
    else:
        rows, tokens = 8, 1024
    shape, folder, data = SHAPES[name], scratch / "timed", scratch / "timed.jsonl"
    _require_disk_space(shape, scratch)
    progress(f"writing a model of the shape of {name}")
    write_model(shape, folder, compute.device)
    write_data(shape, data, "text", rows, tokens)
    settings = Settings(str(folder), str(data), batch_size=rows, max_length=tokens, max_steps=STEPS)

    def watch() -> Stopwatch:
        gc.collect()
        return Stopwatch(compute.device)

    results = {
        "trainready": contenders.ours(
            settings, watch(), device_kind, disabled, unified=unified, progress=progress
        )
    }
    try:
        results["transformers + PEFT"] = contenders.transformers_and_peft(
            settings, watch(), compute, micro_batch=1, checkpointing=device_kind != "cpu", progress=progress
        )
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        results["trainready"]["notices"].append("transformers + PEFT ran out of memory, and is left out")
    if family == "llama":
        results["the limit"] = contenders.limit(shape, rows, tokens, STEPS, compute, watch())
    return {"shape": name, "rows": rows, "tokens": tokens, "contenders": results}


def _require_disk_space(shape: Shape, scratch: Path) -> None:
    needed, free = 2 * meta_model(shape.config()).num_parameters(), shutil.disk_usage(scratch).free
    if needed > free:
        place = f"{scratch.parent}, which has {free / 1e9:.1f} GB free"
        cause = f"its random model needs {needed / 1e9:.1f} GB in {place}"
        raise Failure(cause, blame="machine", hint="free some space there, and run `trainready bench` again")


def _shares_memory(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.get_device_properties(device).is_integrated)
    return device.type == "mps"

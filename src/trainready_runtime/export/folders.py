"""A model or an adapter as a folder that transformers and PEFT load."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from safetensors.torch import save_file

from trainready_runtime.core.errors import Failure
from trainready_runtime.data.traits import thinking_is_off
from trainready_runtime.export.gguf_file import require_f16
from trainready_runtime.export.source_model import Trained
from trainready_runtime.models.loading import PROCESSOR_FILES
from trainready_runtime.models.weights import INDEX, SINGLE, Weights

SHARD_BYTES = 5 * 10**9
_COMPANIONS = ("tokenizer.model", "*.tiktoken", PROCESSOR_FILES, "LICENSE*")


def write_adapter(trained: Trained, folder: Path) -> None:
    assert trained.adapter
    for path in trained.adapter.glob("adapter_model.*"):
        shutil.copyfile(path, folder / path.name)
    config = PeftConfig.from_pretrained(str(trained.adapter))
    files = trained.files
    replace(config, base_model_name_or_path=files.name, revision=files.revision).save_pretrained(str(folder))
    _write_tokenizer(trained, folder)


def write_merged(
    trained: Trained, folder: Path, dtype: torch.dtype | None, progress: Callable[[int, int], None]
) -> None:
    """`dtype` None leaves each weight in its own."""
    text, weights, whole = trained.merge(in_fp32=dtype == torch.float32)
    if whole:
        (whole.to(dtype) if dtype else whole).save_pretrained(folder, max_shard_size=SHARD_BYTES)
    else:
        _write_shards(weights, folder, dtype, progress)

    # The model's own file, since other programs may not read what this transformers would write.
    config = json.loads((trained.files.folder / "config.json").read_bytes())
    config.pop("quantization_config", None)
    config.get("text_config", config)["vocab_size"] = text.vocab_size
    for part in config, config.get("text_config", {}):
        part["tie_word_embeddings"] = text.tie_word_embeddings
        if dtype:
            part["dtype"] = part["torch_dtype"] = str(dtype).removeprefix("torch.")
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    places = [trained.files.folder]
    with suppress(Failure):  # a full run stands without the model that it started from
        places.insert(0, trained.origin().folder)
    patterns = (*_COMPANIONS, *["*.py"] * ("auto_map" in config))
    for path in (path for place in places for pattern in patterns for path in place.glob(pattern)):
        shutil.copyfile(path, folder / path.name)
    _write_tokenizer(trained, folder)
    if (template := folder / "chat_template.jinja").is_file() and thinking_is_off(trained.tokenizer):
        # llama.cpp's converter keeps no key of ours, so `serve` finds this comment, which renders as nothing.
        template.write_bytes(b"{# trainready.thinking_is_off #}\n" + template.read_bytes())


def _write_shards(
    weights: Weights, folder: Path, dtype: torch.dtype | None, progress: Callable[[int, int], None]
) -> None:
    """As the base is divided, and further where one of its files is very large."""
    types = {
        name: dtype if dtype and each.dtype.is_floating_point else each.dtype
        for name, each in weights.items()
    }
    sizes = {name: weights[name].count * types[name].itemsize for name in weights}
    shards: list[list[str]] = []
    for name in sorted(weights, key=lambda name: weights[name].shard):
        same = shards and weights[shards[-1][0]].shard == weights[name].shard
        if not same or sum(map(sizes.__getitem__, [*shards[-1], name])) > SHARD_BYTES:
            shards.append([])
        shards[-1].append(name)

    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else SINGLE
        tensors: dict[str, Any] = {}
        for name in names:
            tensors[name], files[name] = weights[name].load().to(types[name]), file
            if types[name] == torch.float16:
                require_f16(name, tensors[name])
            progress(len(files), len(weights))
        save_file(tensors, folder / file, metadata={"format": "pt"})
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _write_tokenizer(trained: Trained, folder: Path) -> None:
    trained.tokenizer.save_pretrained(folder)
    trained.generation.to_json_file(folder / "generation_config.json")

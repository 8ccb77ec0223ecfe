"""Writes a merged model or an adapter as a folder that transformers and PEFT can load."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from safetensors.torch import save_file

from trainready_runtime.core.errors import Failure
from trainready_runtime.data.traits import thinking_is_off
from trainready_runtime.export.gguf_file import require_f16
from trainready_runtime.export.merging import merge
from trainready_runtime.export.source_model import SourceModel
from trainready_runtime.export.vision import Vision
from trainready_runtime.models.weights import INDEX, SINGLE, Weights

SHARD_BYTES = 5 * 10**9
_COPIED_FILES = ("tokenizer.model", "*.tiktoken", "LICENSE*")


def write_adapter(trained: SourceModel, folder: Path) -> None:
    assert trained.adapter
    for path in trained.adapter.glob("adapter_model.*"):
        shutil.copyfile(path, folder / path.name)
    config = PeftConfig.from_pretrained(str(trained.adapter))
    files = trained.files
    replace(config, base_model_name_or_path=files.name, revision=files.revision).save_pretrained(str(folder))
    _write_tokenizer(trained, folder)


def write_merged(
    trained: SourceModel, folder: Path, dtype: torch.dtype | None, progress: Callable[[int, int], None]
) -> None:
    """Writes the merged model. With `dtype` None, each weight keeps its own."""
    merged = merge(trained, in_fp32=dtype == torch.float32)
    if merged.is_in_memory:
        model = merged.model.to(dtype) if dtype else merged.model
        model.save_pretrained(folder, max_shard_size=SHARD_BYTES)
    else:
        _write_shards(trained.checkpoint.as_stored(merged.weights), folder, dtype, progress)

    # Edit the original file, since other programs may not read what this version of transformers writes.
    config = json.loads((trained.files.folder / "config.json").read_bytes())
    config.pop("quantization_config", None)
    config.get("text_config", config)["vocab_size"] = merged.config.vocab_size
    for part in config, config.get("text_config", {}):
        part["tie_word_embeddings"] = merged.config.tie_word_embeddings
        if dtype:
            part["dtype"] = part["torch_dtype"] = str(dtype).removeprefix("torch.")
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    sources = [trained.files.folder]
    with suppress(Failure):  # a full fine-tune can be exported without its base model
        sources.insert(0, trained.origin().folder)
    patterns = list(_COPIED_FILES)
    if "auto_map" in config:  # the model has its own code
        patterns.append("*.py")
    for source, pattern in product(sources, patterns):
        for path in source.glob(pattern):
            shutil.copyfile(path, folder / path.name)
    _write_tokenizer(trained, folder)
    template = folder / "chat_template.jinja"
    if template.is_file() and thinking_is_off(trained.tokenizer):
        # llama.cpp's converter drops custom metadata, so `serve` looks for this comment in the template.
        template.write_bytes(b"{# trainready.thinking_is_off #}\n" + template.read_bytes())


def _write_shards(
    weights: Weights, folder: Path, dtype: torch.dtype | None, progress: Callable[[int, int], None]
) -> None:
    """Writes the weights in the same shards as the base model, and splits any shard that is too large."""
    dtypes = {
        name: dtype if dtype and each.dtype.is_floating_point else each.dtype
        for name, each in weights.items()
    }
    sizes = {name: weights[name].count * dtypes[name].itemsize for name in weights}
    shards: list[list[str]] = []
    shard_bytes = 0
    for name in sorted(weights, key=lambda name: weights[name].shard):
        same_base_shard = shards and weights[shards[-1][0]].shard == weights[name].shard
        if not same_base_shard or shard_bytes + sizes[name] > SHARD_BYTES:
            shards.append([])
            shard_bytes = 0
        shards[-1].append(name)
        shard_bytes += sizes[name]

    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else SINGLE
        tensors: dict[str, Any] = {}
        for name in names:
            tensors[name], files[name] = weights[name].load().to(dtypes[name]).contiguous(), file
            if dtypes[name] == torch.float16:
                require_f16(name, tensors[name])
            progress(len(files), len(weights))
        save_file(tensors, folder / file, metadata={"format": "pt"})
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _write_tokenizer(trained: SourceModel, folder: Path) -> None:
    """Writes the tokenizer, with the processor and the generation config that go with it."""
    trained.tokenizer.save_pretrained(folder)
    Vision(trained).copy_processor(folder)
    trained.generation_config.to_json_file(folder / "generation_config.json")

"""The model that the smoke test trains, and the text that it trains on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from trainready_runtime.core.errors import Failure
from trainready_runtime.data.examples import Row
from trainready_runtime.models.hub import ModelFiles, fetch_weights, find_model
from trainready_runtime.models.loading import load_config, load_tokenizer, model_load_errors
from trainready_runtime.models.quantization import stored_quantization
from trainready_runtime.ops.batches import continued

BUILT_IN = "built-in tiny Llama"


@dataclass(frozen=True)
class SmokeModel:
    files: ModelFiles
    rows: list[Row]
    learning_rate: float


def tiny_llama(folder: Path) -> SmokeModel:
    """Builds a random byte-level Llama, and saves it so that it is loaded like any other model."""
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=320,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=128,
        initializer_range=0.06,  # the head is frozen, and at the usual 0.02 no adapter can make it confident
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        if "norm" in name:  # left at one, these would hide a norm that ignores them
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    model.save_pretrained(folder)
    return SmokeModel(
        ModelFiles(BUILT_IN, folder, None), _rows(lambda text: list(text.encode())), learning_rate=5e-3
    )


def real_model(name: str, progress: Callable[[str], None]) -> SmokeModel:
    files = find_model(name, progress)
    with model_load_errors(name):
        if stored_quantization(load_config(files.folder)):
            cause = f"`{name}` is already quantised, so it has no exact reference"
            raise Failure(cause, blame="input", hint="give the unquantised model")
    rows = _rows(load_tokenizer(files).encode)
    fetch_weights(files, progress)
    return SmokeModel(files, rows, learning_rate=1e-3)


def _rows(encode: Callable[[str], list[int]]) -> list[Row]:
    """Returns two rows of different lengths, which also tests that packed examples stay separate."""
    text = resources.files(__package__).joinpath("text.txt").read_text(encoding="utf-8")
    lines = [encode(line)[:n] for line, n in zip(text.splitlines(), (65, 49), strict=True)]
    return [Row((continued(tokens[:1], tokens[1:]),), {}) for tokens in lines]

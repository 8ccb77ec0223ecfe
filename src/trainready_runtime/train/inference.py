"""Loads what a run has saved, to generate text with transformers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from trainready_kernels import reference_operations
from trainready_runtime.core.devices import DTYPE_NAMES, Compute, forked_rng
from trainready_runtime.core.settings import Settings
from trainready_runtime.models.hub import ModelFiles, fetch_weights, find_model
from trainready_runtime.models.loading import load_tokenizer
from trainready_runtime.ops.attention import Attention
from trainready_runtime.train.builder import ModelBuilder
from trainready_runtime.train.setup import Hardware

Prompt = str | Sequence[Mapping[str, Any]]


class TrainedModel:
    """A run's result or checkpoint, in the precision that it was trained in."""

    def __init__(self, folder: Path, settings: Settings, plan: Mapping[str, Any], hardware: Hardware) -> None:
        trust, device = settings.trust_remote_code, hardware.world.device
        files = find_model(
            settings.model,
            _ignore,
            trust_remote_code=trust,
            revision=plan["model_revision"],
            already_trained=True,
        )
        fetch_weights(files, _ignore)
        dtypes = {name: dtype for dtype, name in DTYPE_NAMES.items()} | {"fp8": torch.bfloat16}
        compute = Compute(device, dtypes[plan["precision"]], "fused_attention" not in hardware.disabled)
        builder = ModelBuilder(
            files, settings, compute, reference_operations(), Attention(), "generic", plan["four_bit"]
        )
        with forked_rng(device):  # adding adapters seeds torch
            self.model = builder.load(folder).eval()
        self.tokenizer = load_tokenizer(ModelFiles(str(folder), folder, None), trust_remote_code=trust)
        self.uses_template = plan["data"]["template"] != "none"
        self.end_tokens = self.model.generation_config.eos_token_id or self.tokenizer.eos_token_id
        if (folder / "generation_config.json").is_file():  # it has the template's end-of-turn tokens too
            self.end_tokens = GenerationConfig.from_pretrained(folder).eos_token_id

    def generate(self, prompt: Prompt, max_new_tokens: int, temperature: float) -> str:
        """Returns the completion of a text or a conversation. A temperature of 0 is greedy."""
        if isinstance(prompt, str) and not self.uses_template:
            inputs = self.tokenizer(prompt, return_tensors="pt")
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
            inputs = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
            )
        tokens = inputs["input_ids"].to(self.model.device)
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        output = self.model.generate(
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=max_new_tokens,
            eos_token_id=self.end_tokens,
            pad_token_id=self.tokenizer.eos_token_id,
            **sampling,
        )
        return str(self.tokenizer.decode(output[0, tokens.shape[1] :], skip_special_tokens=True))


def _ignore(message: str) -> None:
    pass

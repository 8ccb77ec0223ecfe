"""Random models with the shapes of real ones, and data for them. Speed does not depend on the weights."""

from __future__ import annotations

import json
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from trainready_runtime.models.loading import meta_model

_SPECIAL = ["<unk>", "<s>", "</s>", "<pad>", "user", "assistant"]
_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool


SHAPES = {
    "Llama-3.1-8B": Shape(32, 4096, 14336, 32, 8, 128256, tied=False),
    "Llama-3.2-1B": Shape(16, 2048, 8192, 32, 8, 128256, tied=True),
    "SmolLM2-135M": Shape(30, 576, 1536, 9, 3, 49152, tied=True),
}


def write_model(shape: Shape, folder: Path, device: torch.device) -> None:
    """Writes a random Llama, one layer to a file so that it is never in memory all at once."""
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=shape.tied,
        max_position_embeddings=2**17,
        rms_norm_eps=1e-5,
        bos_token_id=1,
        eos_token_id=2,
        pad_token_id=3,
    )
    config.save_pretrained(folder)
    sizes = {name: parameter.shape for name, parameter in meta_model(config).named_parameters()}
    index = {
        name: f"model-{name.split('.')[2] if '.layers.' in name else 'ends'}.safetensors" for name in sizes
    }
    torch.manual_seed(0)
    for file in dict.fromkeys(index.values()):
        weights = {
            name: (0.02 * torch.randn(size, device=device) + (len(size) == 1)).bfloat16().cpu()
            for name, size in sizes.items()
            if index[name] == file
        }
        save_file(weights, folder / file, metadata={"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))

    words = [*_SPECIAL, *(f"w{number}" for number in range(len(_SPECIAL), shape.vocabulary))]
    word_tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    word_tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("unk_token", "bos_token", "eos_token", "pad_token"), _SPECIAL, strict=False))
    PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer, chat_template=_TEMPLATE, **special
    ).save_pretrained(folder)


def write_data(shape: Shape, file: Path, kind: str, rows: int, tokens: int) -> None:
    """Writes random rows: `tokens` long for `text` and `prompts`, and of mixed lengths for `chat`."""
    rng = random.Random(0)

    def words(count: float) -> str:
        return " ".join(
            f"w{rng.randrange(len(_SPECIAL), shape.vocabulary)}" for _ in range(max(1, int(count)))
        )

    def row() -> dict[str, str]:
        if kind == "text":
            return {"text": words(tokens - 1)}
        if kind == "prompts":
            return {"prompt": words(tokens - 3)}
        length = min(tokens * rng.lognormvariate(-0.32, 0.8), 4 * tokens - 8)
        return {"prompt": words(length / 3), "completion": words(2 * length / 3)}

    file.write_text("".join(json.dumps(row()) + "\n" for _ in range(rows)))

"""Random models with the shapes of real ones, and data for them. Speed does not depend on the weights."""

from __future__ import annotations

import json
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from trainready_runtime.bench.shapes import Shape
from trainready_runtime.models.loading import meta_model

_WRITERS = 4
_SPECIAL = ["<unk>", "<s>", "</s>", "<pad>", "user", "assistant"]
_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def write_model(shape: Shape, folder: Path, device: torch.device) -> None:
    write_weights(shape, folder, device)
    _write_tokenizer(shape.config().vocab_size, folder)


def write_weights(shape: Shape, folder: Path, device: torch.device) -> None:
    """Writes a random model, one layer to a file so that it is never in memory all at once."""
    config = shape.config()
    model = meta_model(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    sizes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    if config.tie_word_embeddings:
        del sizes["lm_head.weight"]
    index = {name: _file_of(name) for name in sizes}

    def write_file(seed: int, file: str) -> None:
        generator = torch.Generator(device).manual_seed(seed)
        weights = {
            name: _random_weight(size, generator) for name, size in sizes.items() if index[name] == file
        }
        save_file(weights, folder / file, metadata={"format": "pt"})

    with ThreadPoolExecutor(_WRITERS) as threads:
        list(threads.map(write_file, count(), dict.fromkeys(index.values())))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


def _write_tokenizer(vocab_size: int, folder: Path) -> None:
    words = [*_SPECIAL, *(f"w{number}" for number in range(len(_SPECIAL), vocab_size))]
    word_tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    word_tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("unk_token", "bos_token", "eos_token", "pad_token"), _SPECIAL, strict=False))
    PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer, chat_template=_TEMPLATE, **special
    ).save_pretrained(folder)


def _file_of(weight_name: str) -> str:
    part = weight_name.partition(".layers.")[2].partition(".")[0] or "ends"
    return f"model-{part}.safetensors"


def _random_weight(size: torch.Size, generator: torch.Generator) -> torch.Tensor:
    mean = 1.0 if len(size) == 1 else 0.0  # the vectors are mostly norms' weights
    weight = torch.empty(size, dtype=torch.bfloat16, device=generator.device)
    return weight.normal_(mean, 0.02, generator=generator).cpu()


def write_data(shape: Shape, file: Path, kind: str, rows: int, tokens: int) -> None:
    """Writes random rows: `tokens` long for `text` and `prompts`, and of mixed lengths for `chat`."""
    rng = random.Random(0)
    vocab_size = shape.config().vocab_size

    def words(length: float) -> str:
        return " ".join(f"w{rng.randrange(len(_SPECIAL), vocab_size)}" for _ in range(max(1, int(length))))

    def row() -> dict[str, str]:
        if kind == "text":
            return {"text": words(tokens - 2)}  # a document gets a token before it and one after it
        if kind == "prompts":
            return {"prompt": words(tokens - 3)}
        length = min(tokens * rng.lognormvariate(-0.32, 0.8), 4 * tokens - 8)
        return {"prompt": words(length / 3), "completion": words(2 * length / 3)}

    file.write_text("".join(json.dumps(row()) + "\n" for _ in range(rows)))

"""A random model of Qwen3.5's type with its vision tower and processor, and rows with one image each."""

from __future__ import annotations

import json
import string
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen3_5Tokenizer

from trainready_runtime.bench import subjects
from trainready_runtime.bench.shapes import Shape

IMAGE_SIDE = 1024  # which gives 1,024 tokens
IMAGE_TOKENS = (IMAGE_SIDE // 32) ** 2 + 2  # with the markers around them
# In the order of their ids in the shape's configuration.
SPECIAL_TOKENS = [
    *("<unk>", "<s>", "</s>", "<pad>"),
    *("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"),
]
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role[0] }}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}a{% endif %}"
)
PIXELS = {
    "processor_class": "Qwen3VLProcessor",
    "patch_size": 16,
    "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
}
PROCESSOR_FILES = {
    "preprocessor_config.json": PIXELS | {"image_processor_type": "Qwen2VLImageProcessor"},
    "video_preprocessor_config.json": PIXELS | {"video_processor_type": "Qwen3VLVideoProcessor"},
}


def write_model(shape: Shape, folder: Path, device: torch.device) -> None:
    """Writes the model, with a tokenizer of Qwen's class that has one token for each byte."""
    subjects.write_weights(shape, folder, device)
    tokens = [*SPECIAL_TOKENS, *sorted(ByteLevel.alphabet())]
    Qwen3_5Tokenizer(
        vocab={token: number for number, token in enumerate(tokens)},
        merges=[],
        unk_token="<unk>",
        eos_token="</s>",
        pad_token="<pad>",
        extra_special_tokens=SPECIAL_TOKENS[4:],
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    for name, values in PROCESSOR_FILES.items():
        (folder / name).write_text(json.dumps(values))


def write_data(file: Path, rows: int, tokens: int) -> None:
    """Writes rows of `tokens` tokens. No two share an image, so that no cache of features can help."""
    rng = np.random.default_rng(0)
    answer_length = tokens - IMAGE_TOKENS - 5  # two roles, two ends, and the question
    lines = []
    for number in range(rows):
        coarse = Image.fromarray(rng.integers(256, size=(64, 64, 3), dtype=np.uint8))
        name = f"{file.stem}-{number}.jpg"
        coarse.resize((IMAGE_SIDE, IMAGE_SIDE)).save(file.with_name(name))
        answer = "".join(rng.choice(list(string.ascii_letters), answer_length))
        asked = [{"type": "image", "image": name}, {"type": "text", "text": "?"}]
        messages = [
            {"role": "user", "content": asked},
            {"role": "assistant", "content": [{"type": "text", "text": answer}]},
        ]
        lines.append(json.dumps({"messages": messages}) + "\n")
    file.write_text("".join(lines))

"""Tiny image-text models on disk, each with its family's real processor, markers and form of template."""

import copy
import json
from dataclasses import dataclass, field

import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from trainready_runtime.models import tiny
from trainready_runtime.models.families import all_families
from trainready_runtime.models.spec import TINY

END = "</s>"
_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


@dataclass(frozen=True)
class _Kind:
    marker: str  # what the template writes for an image
    tokens: dict  # the special tokens, by the tokenizer's attribute for each
    processor: dict  # `processor_config.json`
    image_processor: dict  # `preprocessor_config.json`
    token_ids: dict = field(default_factory=dict)  # the attributes in `tokens`, by the configuration's option
    more_tokens: tuple = ()
    vision: dict = field(default_factory=dict)  # changes to the family's tiny tower


_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_IDEFICS3 = _Kind(
    "<image>",
    {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"},
    {"processor_class": "Idefics3Processor", "image_seq_len": 4},
    {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 32},
        "max_image_size": {"longest_edge": 16},
    },
    more_tokens=(
        "<global-img>",
        "<end_of_utterance>",
        *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    ),
    vision={"intermediate_size": 16},
)
_QWEN = _Kind(
    "<|vision_start|><|image_pad|><|vision_end|>",
    {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    {"processor_class": "Qwen3VLProcessor"},
    {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 16,
        "size": {"shortest_edge": 32 * 32, "longest_edge": 256 * 256},
        **_HALVES,
    },
    {f"{name}_token_id": f"{name}_token" for name in ("video", "vision_start", "vision_end")},
    vision={"intermediate_size": 16},
)
_GEMMA3 = _Kind(
    "<start_of_image>",
    {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
    {"processor_class": "Gemma3Processor", "image_seq_length": 9},
    {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 48, "width": 48}},
    {"boi_token_index": "boi_token", "eoi_token_index": "eoi_token"},
    vision={"intermediate_size": 16},
)
_GEMMA4 = _Kind(
    "<|image|>",
    {
        "image_token": "<|image|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "audio_token": "<|audio|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
    },
    {"processor_class": "Gemma4Processor"},
    {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70},
    {"boi_token_id": "boi_token", "eoi_token_id": "eoi_token"},
    more_tokens=("<|video|>",),
    vision={"intermediate_size": 32, "patch_size": 4, "position_embedding_size": 256},
)
_LLAVA = _Kind(
    "<image>",
    {"image_token": "<image>"},
    {
        "processor_class": "LlavaProcessor",
        "patch_size": 8,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    },
    {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": 16},
        "crop_size": {"height": 16, "width": 16},
    },
)
_KINDS = {
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,  # its own processor needs the package num2words
    "qwen3_vl": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "gemma3": _GEMMA3,
    "gemma4": _GEMMA4,
    "gemma4 with experts": _GEMMA4,
    "llava": _LLAVA,  # has no family, and so takes the generic path
}
NAMES = list(_KINDS)

_CLIP = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1}
_CONFIGS = {
    name: (model_type, values)
    for model_type, family in all_families().items()
    for name, values in family.tiny.items()
}
_CONFIGS["llava"] = (
    "llava",
    {
        "text_config": TINY | {"model_type": "llama"},
        "vision_config": _CLIP | {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8},
    },
)


def byte_tokenizer():
    """Returns a byte-level BPE tokenizer, whose only merged token is a blank line."""
    vocabulary = [END, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    bpe = Tokenizer(models.BPE({token: number for number, token in enumerate(vocabulary)}, [("Ċ", "Ċ")]))
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=END, pad_token=END)


def save_image_model(
    folder, name="idefics3", *, tokenizer=None, text=(), vision=(), image_processor=(), **top
):
    """Saves a random model of one of `NAMES` in fp32, with its tokenizer and its processor's files.

    `text`, `vision` and `top` change the configuration, and `image_processor` the image processor's. A given
    `tokenizer` gets the family's image tokens, and a template if it has none.
    """
    kind, (model_type, values) = _KINDS[name], copy.deepcopy(_CONFIGS[name])
    tokenizer = tokenizer or byte_tokenizer()
    tokenizer.add_tokens([*kind.tokens.values(), *kind.more_tokens], special_tokens=True)
    tokenizer.chat_template = tokenizer.chat_template or _TEMPLATE.replace("IMAGE", kind.marker)
    tokenizer.init_kwargs |= kind.tokens
    tokenizer.save_pretrained(folder)

    end = tokenizer.eos_token_id
    values["text_config"] |= {
        "vocab_size": len(tokenizer),
        "bos_token_id": end,
        "eos_token_id": end,
        **dict(text),
    }
    values["vision_config"] |= kind.vision | dict(vision)
    for option, attribute in {"image_token_id": "image_token", **kind.token_ids}.items():
        values[option] = tokenizer.convert_tokens_to_ids(kind.tokens[attribute])
    torch.manual_seed(0)
    model = tiny.build(AutoConfig.for_model(model_type, **values | top))
    tiny.randomize(model)
    model.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(kind.processor))
    preprocessor = kind.image_processor | {"processor_class": kind.processor["processor_class"]}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor | dict(image_processor)))
    return folder


def save_picture(path, seed, size=(96, 64)):
    """Saves a picture of random coloured squares, and returns its path as text."""
    colours = torch.randint(256, (4, 4, 3), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)
    Image.fromarray(colours.numpy()).resize(size, Image.Resampling.NEAREST).save(path)
    return str(path)

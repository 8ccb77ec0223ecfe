"""Tiny models on disk, with tokenizers of the kinds that their families have."""

import json
from collections import Counter
from functools import cache

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.data import tiny
from tests.runtime.tiny import config_of, model_of
from trainready_runtime.core.settings import Settings
from trainready_runtime.export.gguf_mapping import find_mapping
from trainready_runtime.export.parity_prompts import TRICKY_TEXTS
from trainready_runtime.export.vocabulary import SPLITTERS
from trainready_runtime.models.loading import auto_class
from trainready_runtime.models.lora import add_adapters, trained_parameters

SPECIAL = ["<unk>", "<bos>", "<eos>", "<|s|>", "<|e|>"]
TEMPLATES = tiny.TEMPLATES | {
    "unreadable": tiny.TEMPLATES["gemma"],  # llama.cpp has no `loop.cycle`
    "gemma": "{{ bos_token }}{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}"
    "{% endif %}" + tiny.TEMPLATES["chatml"],
    "thinks on request": tiny.TEMPLATES["chatml"] + "{% if enable_thinking %}<think>{% endif %}",
    "mistral": "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} "
    "{{ m.content + eos_token }}{% else %}[Q] {{ m.content }}[/Q]{% endif %}{% endfor %}",
}
VOCABULARY = 640  # more than any of the tokenizers has, as in Qwen


@cache
def _byte_level(kind):
    splits, whole_words = next(key for key, name in SPLITTERS.items() if name == kind)
    own = kind in ("gpt-2", "smollm")
    first = pre_tokenizers.Digits(True) if own else pre_tokenizers.Split(Regex(splits[0]), "isolated")
    last = pre_tokenizers.ByteLevel(False, use_regex=own)
    core = Tokenizer(models.BPE())
    # Learnt across all borders, so that a wrong way of splitting gives other tokens.
    core.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=last.alphabet(), max_token_length=4, show_progress=False
    )
    core.train_from_iterator([*TRICKY_TEXTS, "12 23 34 45 56 67 20 24 14 15 59"], trainer)
    core.model.ignore_merges = whole_words
    core.pre_tokenizer = last if kind == "gpt-2" else pre_tokenizers.Sequence([first, last])
    core.normalizer, core.decoder = (
        normalizers.NFC() if kind.startswith("qwen") else None,
        decoders.ByteLevel(),
    )
    return core.to_str()


@cache
def _pieces(kind):
    """As transformers converts SentencePiece's: each way to make a piece is a merge, in their order."""
    text = "".join(TRICKY_TEXTS[:5]).replace(" ", "▁")
    letters = sorted(set(text) - set("\n\r\t"))
    counts = Counter(text[at : at + n] for n in (2, 3) for at in range(len(text) - n))
    pieces = [piece for piece, _ in counts.most_common() if set(piece) <= set(letters)][:250]
    tokens = [*SPECIAL[:3], *(f"<0x{byte:02X}>" for byte in range(256)), *pieces, *letters]
    merges = [(p[:n], p[n:]) for p in pieces for n in range(1, len(p)) if {p[:n], p[n:]} <= set(tokens)]
    numbers = {token: number for number, token in enumerate(tokens)}
    core = Tokenizer(models.BPE(numbers, merges, unk_token="<unk>", byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    if kind.startswith("gemma"):
        core.normalizer = normalizers.Replace(" ", "▁")
        core.add_tokens([AddedToken(text, normalized=kind != "gemma") for text in ("▁▁", "\n\n", "<b>")])
    elif kind == "llama 2":
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return core.to_str()


def tokenizer_of(kind="gpt-2", template="chatml"):
    core = Tokenizer.from_str(_byte_level(kind) if kind in SPLITTERS.values() else _pieces(kind))
    core.add_special_tokens(SPECIAL)
    if kind not in ("gpt-2", "smollm", "qwen2", "qwen35", "gpt-4o"):
        start = [("<bos>", core.token_to_id("<bos>"))]
        core.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=start)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", chat_template=TEMPLATES[template]
    )


def save_model(folder, family="llama", tokenizer=(), *, dtype=torch.float32, shard="1GB", **changes):
    own = tokenizer_of(*tokenizer)
    sizes = {"vocab_size": VOCABULARY, "head_dim": 32, "max_position_embeddings": 256, "num_hidden_layers": 2}
    ends = {"bos_token_id": own.bos_token_id, "eos_token_id": own.eos_token_id}
    model = model_of(family, Settings(method="full"), **sizes | ends | changes)
    for name, buffer in model.named_buffers():
        if name in model.state_dict():  # such as Gemma 4's scalars, which start as 1 and would have no effect
            buffer.uniform_(0.5, 1.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    own.save_pretrained(folder)
    return folder


def save_adapter(folder, base, *, strength=0.05, tokens=None, text_only=False, **options):
    """By PEFT alone, as another trainer would leave it."""
    model = auto_class(AutoConfig.from_pretrained(base), text_only=text_only).from_pretrained(base)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(**usual | options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += strength * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=bool(tokens))
    return folder


def save_tuned(folder, name, tokenizer=(), **changes):
    """Saves a family's tiny model as `base`, and beside it an adapter on its default targets."""
    text = config_of(name).get_text_config()
    base = save_model(folder / "base", name, tokenizer, **_fitted_to_llama_cpp(text) | changes)
    model = add_adapters(auto_class(config_of(name)).from_pretrained(base), Settings(rank=4, alpha=6))
    for parameter in trained_parameters(model).values():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder / "tuned")
    return folder / "tuned"


def _fitted_to_llama_cpp(text):
    """Returns the changes that a tiny configuration needs, where llama.cpp assumes what real models have."""
    # Some architectures assume that the heads together are as wide as the hidden states.
    changes = {"num_hidden_layers": text.num_hidden_layers, "hidden_size": 128}
    mapping = find_mapping(text)
    if mapping and mapping.ignored_window(text):
        changes["sliding_window"] = 64  # the prompts must fit in it
    if hasattr(text, "linear_key_head_dim"):
        changes["linear_value_head_dim"] = text.linear_key_head_dim
    if hasattr(text, "norm_topk_prob"):
        changes |= {"norm_topk_prob": True, "mlp_only_layers": []}
    if hasattr(text, "swiglu_limit"):
        changes["swiglu_limit"] = 7.0
    if hasattr(text, "vocab_size_per_layer_input"):
        changes["vocab_size_per_layer_input"] = VOCABULARY
    rope = text.rope_parameters
    if rope.get("truncate") is False:  # llama.cpp always rounds the ends of YaRN's ramp
        changes["rope_parameters"] = rope | {"truncate": True}
    if rope.get("rope_type") == "longrope":
        # llama.cpp chooses the factors by the size of its context, and transformers by the prompt's length.
        head_dim = text.head_dim
        changes |= {"head_dim": head_dim, "hidden_size": head_dim * text.num_attention_heads}
        changes |= {"original_max_position_embeddings": 512, "max_position_embeddings": 4096}
    return changes


@torch.no_grad()
def logits(base, adapter=None, tokens=None):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    return model(input_ids=torch.arange(5, 25)[None]).logits


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def listing(folder):
    """Without the receipts of GGUF files."""
    return sorted(path.name for path in folder.iterdir() if ".gguf.trainready-" not in path.name)

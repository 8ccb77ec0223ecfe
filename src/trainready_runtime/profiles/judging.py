"""What the checks share: references to compare with, and a tiny model."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainready_runtime.core.errors import Failure
from trainready_runtime.verify.compare import relative_error
from trainready_runtime.verify.device import check_arithmetic

WORDS = "the quick brown fox jumps over a lazy dog while seven birds sing".split()  # noqa: SIM905
LOSS_RATIO = 0.8


def close(what: str, actual: Tensor, expected: Tensor, tolerance: float) -> str:
    error = relative_error(actual, expected)
    if not error <= tolerance:
        raise Failure(f"{what} is off by {error:.2g}, and the limit is {tolerance:.2g}")
    return f"{what} is within {error:.2g} of the reference (limit {tolerance:.2g})"


def fallen(what: str, losses: Sequence[float]) -> str:
    story = f"{what} took the loss from {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps"
    if not 0 < losses[-1] <= LOSS_RATIO * losses[0]:
        raise Failure(f"{story}, which is not a fifth less")
    return story


def arithmetic(device: torch.device) -> str:
    """For an environment that has no smoke fine-tune."""
    found = check_arithmetic([device])
    story = f"{found.subject} is within {found.error:.2g} of the CPU's (limit {found.tolerance:.2g})"
    if not found.error <= found.tolerance:
        raise Failure(story.replace("is within", "is only within"))
    return f"torch's {story}"


def tiny_model(folder: Path) -> Any:
    """A Llama with random weights and a tokenizer, saved there. Its heads are of a size that all take."""
    transformers, tokenizers = import_module("transformers"), import_module("tokenizers")
    names = ["<pad>", "<end>", *WORDS]
    names += [f"w{number}" for number in range(256 - len(names))]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(names)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    )
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4,
        max_position_embeddings=512, initializer_range=0.06, pad_token_id=0, bos_token_id=1, eos_token_id=1,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model

"""What the checks share: comparisons with a reference, and a tiny model."""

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


def require_close(what: str, actual: Tensor, expected: Tensor, tolerance: float) -> str:
    """Raises unless `actual` is within the relative tolerance. Returns a summary for the user."""
    error = relative_error(actual, expected)
    if not error <= tolerance:
        raise Failure(f"{what} is off by {error:.2g}, and the limit is {tolerance:.2g}")
    return f"{what} is within {error:.2g} of the reference (limit {tolerance:.2g})"


def require_falling_loss(what: str, losses: Sequence[float]) -> str:
    """Raises unless the loss has fallen to `LOSS_RATIO` of its first value. Returns a summary."""
    summary = f"{what} took the loss from {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps"
    if not 0 < losses[-1] <= LOSS_RATIO * losses[0]:
        raise Failure(f"{summary}, which is not a fifth less")
    return summary


def arithmetic(device: torch.device) -> str:
    """Checks a small layer on the device, for an environment that cannot run the smoke fine-tune."""
    found = check_arithmetic([device])
    distance = f"{found.error:.2g} of the CPU's (limit {found.tolerance:.2g})"
    if not found.acceptable:
        raise Failure(f"{found.subject} is only within {distance}")
    return f"torch's {found.subject} is within {distance}"


def tiny_model(folder: Path) -> Any:
    """Saves and returns a random Llama with a tokenizer. Its head size is one that every engine supports."""
    transformers, tokenizers = import_module("transformers"), import_module("tokenizers")
    names = ["<pad>", "<end>", *WORDS]
    names += [f"w{number}" for number in range(256 - len(names))]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(names)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    )
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=512,
        initializer_range=0.06,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model

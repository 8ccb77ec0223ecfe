"""Adds the tokens of `--add-tokens` to a tokenizer, and gives them rows in the embedding and the head."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tokenizers import AddedToken

from trainready_runtime.core.errors import Failure
from trainready_runtime.models.untrained_tokens import sample

Pieces = Mapping[int, Sequence[int]]
"""For each token, the tokens that spelled its text before it was added."""

_REUSE_HINT = "give `--add-tokens` tokens that its vocabulary has and does not use, such as `<unused0>`"


def add_to_tokenizer(tokenizer: Any, texts: Sequence[str]) -> dict[int, list[int]]:
    """Makes each text a single token, and returns their `Pieces`. A token that exists keeps its id.

    They are not special tokens, so decoding and llama.cpp show them in a completion.
    """
    vocabulary = tokenizer.get_vocab()
    spellings = {text: tokenizer.encode(text, add_special_tokens=False) for text in texts}
    for text in texts:
        if text not in vocabulary:
            continue
        # A byte-level vocabulary names its bytes by characters, so its `é` is not that letter.
        if tokenizer.decode([vocabulary[text]], clean_up_tokenization_spaces=False) != text:
            cause = f"`{text}` cannot be added, since it is the tokenizer's name for other text"
            raise Failure(cause, blame="input", hint="leave it out of `--add-tokens`")
    new = [text for text in texts if text not in vocabulary or spellings[text] != [vocabulary[text]]]
    tokenizer.add_tokens([AddedToken(text, normalized=False, special=False) for text in new])
    return {tokenizer.convert_tokens_to_ids(text): spellings[text] for text in texts}


def require_growable(model: Any, name: str) -> None:
    """Refuses a model in which a new token needs more than a row in the embedding and one in the head."""
    if getattr(model.config.get_text_config(), "hidden_size_per_layer_input", 0):
        obstacle = "its per-layer embedding table cannot grow"
    elif getattr(model.get_output_embeddings(), "bias", None) is not None:
        obstacle = "the bias of its head cannot grow"
    else:
        return
    raise Failure(
        f"`{name}` has no spare rows for new tokens, and {obstacle}", blame="input", hint=_REUSE_HINT
    )


@torch.no_grad()
def grow(model: Any, size: int) -> None:
    """Gives the embedding and the head at least `size` rows. The new ones start at the mean row."""
    before = len(model.get_input_embeddings().weight)
    if size <= before:
        return
    model.resize_token_embeddings(size, mean_resizing=False)
    for table in _tables(model):
        table[before:] = sample(table[:before]).mean(0)


@torch.no_grad()
def initialize(model: Any, pieces: Pieces) -> None:
    """Starts each token's rows at the mean of its pieces' rows.

    The token then reads roughly as its text did. Its logit is the mean of its pieces' logits, so it does not
    displace the tokens that the model already writes.
    """
    if not pieces:
        return
    grow(model, max(pieces) + 1)
    for table in _tables(model):
        for token, spelling in pieces.items():
            if spelling:
                table[token] = table[list(spelling)].float().mean(0)


def _tables(model: Any) -> set[torch.Tensor]:
    """Returns the weights of the embedding and the head, which are one if they are tied."""
    return {model.get_input_embeddings().weight, model.get_output_embeddings().weight}

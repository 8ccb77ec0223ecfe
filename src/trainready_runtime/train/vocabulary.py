"""Checks that the model has an embedding for each token of the data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from trainready_runtime.core.errors import Failure
from trainready_runtime.data.corpus import Corpus
from trainready_runtime.data.examples import Row


def check_vocabulary(name: str, size: int, tokenizer: Any, corpora: Iterable[Corpus]) -> list[str]:
    """Refuses data with a token beyond the embedding's `size` rows. Returns notices."""
    beyond = {token for token, number in tokenizer.get_vocab().items() if number >= size}
    if not beyond:
        return []
    mismatch = (
        f"the tokenizer of `{name}` is larger than the model's embedding "
        f"({len(tokenizer):,} tokens against {size:,} rows)"
    )
    for row in rows_of(*corpora):
        largest = max(int(example.tokens.max()) for example in row.examples)
        if largest >= size:
            raise Failure(
                f"{mismatch}, and the data uses `{tokenizer.convert_ids_to_tokens(largest)}`, "
                "which has no row",
                blame="input",
                hint="give the model its own tokenizer, or call "
                "`model.resize_token_embeddings(len(tokenizer))` and save the model again",
            )
    # Gemma 3's text models come with the image token of their multimodal siblings.
    if beyond <= {getattr(tokenizer, "image_token", None)}:
        return []
    return [f"{mismatch}; the data uses none of the extra tokens, and the model cannot read them"]


def rows_of(*corpora: Corpus) -> Iterator[Row]:
    for corpus in dict.fromkeys(corpora):  # held-out rows are in the training corpus
        for index in range(len(corpus)):
            yield corpus[index]

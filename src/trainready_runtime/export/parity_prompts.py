"""The texts and prompts of the parity check, with the tokens that transformers' tokenizer gives for them."""

from __future__ import annotations

import unicodedata
from typing import Any

from trainready_runtime.data.traits import thinking_is_off
from trainready_runtime.export import gguf_mapping
from trainready_runtime.export.source_model import QUESTION, SourceModel

TRICKY_TEXTS = (
    "The capital of France is Paris.",
    "  two spaces first,   three within,\tand one last ",
    "def f(x):\n    if x:\n\t\treturn {'a': [1, 2]}\n\n\n        # done\r\n",
    "In 2024, 1234567 + 3.14159 = 1,234,570.14159 (about 10^6)",
    "I'm sure they'LL say it isn't John's: don’t!?...",  # noqa: RUF001
    "Zoë's naïve café, and cafe\u0301 with a loose accent; Straße",
    "你好，世界。こんにちは 안녕하세요",  # noqa: RUF001
    "Привет, мир! مرحبا नमस्ते สวัสดี",
    "🦙 👩\u200d👩\u200d👧 ✓ ∑ ½ no\u00a0break",
    'https://example.org/a_b?c=d&e=%20 <b>"x"</b> C:\\path\\to',
)
_PROSE = (
    "Every morning the baker lit the oven, weighed the flour and counted the eggs. "
    "One day there were only seven, so she asked her neighbour, who said that"
)
_TURNS = [
    QUESTION,
    {"role": "assistant", "content": "A model."},
    {"role": "user", "content": "Name 3 rivers."},
]
ANSWER_TOKENS = 16


def questions(trained: SourceModel) -> dict[str, Any]:
    tokenizer, vocabulary, config = trained.tokenizer, trained.vocabulary, trained.config.get_text_config()

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    end = tokenizer.eos_token or ""
    prefix = end if vocabulary.drops_first_space else ""
    texts = [prefix + text for text in (*TRICKY_TEXTS, f"a{end}b {end} c{end}\n")]
    if vocabulary.composes:  # llama.cpp does not normalize
        texts = [unicodedata.normalize("NFC", text) for text in texts]
    chats = [text for text in map(trained.render_chat, ([QUESTION], _TURNS)) if text]
    context = gguf_mapping.ignored_window(config) or getattr(config, "max_position_embeddings", None) or 1024
    answer_tokens = min(ANSWER_TOKENS, context // 4)
    prompts = [*map(encode, chats), tokenizer.encode(_PROSE), tokenizer.encode(TRICKY_TEXTS[2])]
    return {
        "texts": [(text, encode(text)) for text in texts],
        "exact": vocabulary.is_exact,
        "conversation": (_TURNS, encode(chats[1])) if len(chats) > 1 else None,
        "thinking_is_off": thinking_is_off(tokenizer),
        "ends": [(tokenizer.decode([token]), token) for token in trained.generation_config.eos_token_id],
        "prompts": [prompt[-min(context - answer_tokens - 2, 128) :] for prompt in prompts],
        "answer_tokens": answer_tokens,
        "letter": encode("a")[-1],
    }

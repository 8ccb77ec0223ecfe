"""A tokenizer as GGUF holds it: byte-level BPE, or SentencePiece's kind with bytes to fall back on."""

from __future__ import annotations

import json
import re
from functools import cached_property
from typing import Any

from gguf import GGUFWriter, TokenType

from trainready_runtime.data.tokens import added_bos
from trainready_runtime.data.traits import thinking_is_off

_GPT2, _DIGITS = "ByteLevel's own", "each digit"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|" + _REST.replace("n]*", "n/]*")
# By how text is split, and whether a word that is a token skips the merges. llama.cpp only has names.
SPLITTERS = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGITS, _GPT2), False): "smollm",
    ((rf"{_WORDS}|\p{{N}}|{_REST}",), False): "qwen2",
    ((rf"{_WORDS}|\p{{N}}{{1,3}}|{_REST}",), True): "llama-bpe",
    ((rf"{_WORDS}|\p{{N}}{{1,3}}|{_REST}",), False): "smaug-bpe",
    ((_TEKKEN,), True): "tekken",
}


class Vocabulary:
    def __init__(self, tokenizer: Any, opening: str | None) -> None:
        """`opening` is a conversation as the chat template writes it."""
        self._tokenizer, self._opening = tokenizer, opening
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self._stored: Any = json.loads(backend.to_str()) if backend else {"model": {"type": None}}
        self._model = self._stored["model"]
        self._steps = [*_steps(self._stored.get("normalizer")), *_steps(self._stored.get("pre_tokenizer"))]

    @cached_property
    def kind(self) -> str | None:
        """`sentencepiece`, one of SPLITTERS, or None for one that is not known."""
        if self._model["type"] != "BPE":
            return None
        if not self._has("ByteLevel"):
            return "sentencepiece" if self._model["byte_fallback"] else None
        splits = tuple(filter(None, map(_split_of, self._steps)))
        return SPLITTERS.get((splits, self._model["ignore_merges"]))

    @property
    def is_exact(self) -> bool:
        """Whether llama.cpp has this very algorithm. It only comes near to the others."""
        strips = any(token["lstrip"] or token["rstrip"] for token in self._stored.get("added_tokens", ()))
        return self.kind not in (None, "sentencepiece", "tekken") and not strips

    @property
    def composes(self) -> bool:
        return self._has("NFC")

    @property
    def adds_start(self) -> bool:
        """llama.cpp adds it to conversations too, which had none in training unless the template has it."""
        start = added_bos(self._tokenizer)
        return bool(start) and (self._opening or start).startswith(start)

    @property
    def drops_first_space(self) -> bool:
        """llama.cpp puts a space at the start and after every special token, or nowhere.

        A tokenizer that has one only at the start has none in a conversation that opens with such a token.
        """
        added = tuple(self._tokenizer.get_added_vocab())
        return self._has("Metaspace", prepend_scheme="first") and (self._opening or "").startswith(added)

    def write(self, writer: GGUFWriter, size: int, ends: list[int]) -> None:
        """`size` is the embedding's, which may have spare rows. `ends` starts with the tokenizer's own."""
        tokens, types = self._tokens(size)
        merges = self._model["merges"]
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        if self.kind == "sentencepiece":  # llama.cpp joins the pair with the best score, as BPE the earliest
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            spaced = self._has("Prepend") or any(
                s.get("prepend_scheme", "never") != "never" for s in self._steps
            )
            writer.add_tokenizer_model("llama")
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
            writer.add_add_space_prefix(spaced and not self.drops_first_space)
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(str(self.kind))
            # llama.cpp insists on a merge, and no byte is written as this character.
            writer.add_token_merges([" ".join(pair) for pair in merges] or ["▁ ▁"])

        tokenizer = self._tokenizer
        for add, token in (
            (
                writer.add_bos_token_id,
                tokenizer.bos_token_id if tokenizer.bos_token else next(iter(ends), None),
            ),
            (writer.add_unk_token_id, tokenizer.unk_token_id),
            (writer.add_pad_token_id, tokenizer.pad_token_id),
            *zip(
                (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id),
                ends,
                strict=False,
            ),
        ):
            if token is not None and token < size:
                add(token)
        writer.add_add_bos_token(self.adds_start)
        writer.add_add_eos_token(False)
        if isinstance(template := tokenizer.chat_template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        if template:
            writer.add_chat_template(template)
            if thinking_is_off(tokenizer):  # llama.cpp would turn it on, so `serve` must know
                writer.add_bool("trainready.thinking_is_off", True)

    def _tokens(self, size: int) -> tuple[list[str], list[TokenType]]:
        pieces = self.kind == "sentencepiece"
        known = {
            number: (text, TokenType.BYTE if pieces and re.fullmatch("<0x..>", text) else TokenType.NORMAL)
            for text, number in self._model["vocab"].items()
        }
        for token in self._stored["added_tokens"]:
            text, kind = token["content"], TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
            if pieces and set(text) == {"▁"}:  # Gemma's runs of spaces: llama.cpp takes these as spelt
                if not token["normalized"]:  # then spaces reach it by the merges alone
                    continue
                text = " " * len(text)
            known[token["id"]] = text, kind
        rows = [known.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(size)]
        return [text for text, _ in rows], [kind for _, kind in rows]

    def _has(self, kind: str, **values: object) -> bool:
        return any(step["type"] == kind and values.items() <= step.items() for step in self._steps)


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    if not part or part["type"] != "Sequence":
        return [part] if part else []
    return [
        step for each in part.get("normalizers") or part.get("pretokenizers") or () for step in _steps(each)
    ]


def _split_of(step: dict[str, Any]) -> str | None:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return _GPT2 if step["use_regex"] else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return _DIGITS
    return None if step["type"] == "NFC" else str(step.get("pattern", {}).get("Regex", step["type"]))

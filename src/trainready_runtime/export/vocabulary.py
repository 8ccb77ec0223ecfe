"""Converts a tokenizer to GGUF's metadata: byte-level BPE, or SentencePiece-style BPE with byte fallback."""

from __future__ import annotations

import json
import re
from functools import cached_property
from typing import Any

from gguf import GGUFWriter, TokenType

from trainready_runtime.data.tokens import added_bos
from trainready_runtime.data.traits import thinking_is_off
from trainready_runtime.models.gguf import GgufMapping

_GPT2, _DIGITS = "ByteLevel's own", "each digit"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_LOWER_WORD, _UPPER_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_REST_WITH_SLASH = _REST.replace("n]*", "n/]*")
_TEKKEN = rf"{_LOWER_WORD}|{_UPPER_WORD}|\p{{N}}|{_REST_WITH_SLASH}"
_O200K = rf"{_LOWER_WORD}{_CONTRACTION}?|{_UPPER_WORD}{_CONTRACTION}?|\p{{N}}{{1,3}}|{_REST_WITH_SLASH}"
# Qwen3.5 counts combining marks as letters.
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}|" + _REST.replace(r"\p{L}", r"\p{L}\p{M}")
# llama.cpp's names for pre-tokenizers, by their splitting rules and the tokenizer's `ignore_merges`.
SPLITTERS = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGITS, _GPT2), False): "smollm",
    ((rf"{_WORDS}|\p{{N}}|{_REST}",), False): "qwen2",
    ((rf"{_WORDS}|\p{{N}}{{1,3}}|{_REST}",), True): "llama-bpe",
    ((rf"{_WORDS}|\p{{N}}{{1,3}}|{_REST}",), False): "smaug-bpe",
    ((_TEKKEN,), True): "tekken",
    ((_QWEN35,), False): "qwen35",
    ((_O200K,), True): "gpt-4o",
    ((_O200K,), False): "gpt-4o",
}
_APPROXIMATED = ("sentencepiece", "gemma4", "tekken", "gpt-4o")  # llama.cpp may split rare texts differently
_PHI3_NAME = re.compile("(phi)-?3", re.IGNORECASE)
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}


class Vocabulary:
    def __init__(self, tokenizer: Any, rendered_chat: str | None, mapping: GgufMapping | None = None) -> None:
        """`rendered_chat` is any conversation, rendered with the chat template."""
        self._tokenizer, self._rendered_chat = tokenizer, rendered_chat
        self._sentencepiece_kind = mapping.sentencepiece_kind if mapping else "sentencepiece"
        self._visible_tokens = mapping.visible_tokens if mapping else ()
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self._json: Any = json.loads(backend.to_str()) if backend else {"model": {"type": None}}
        self._model = self._json["model"]
        self._steps = [*_steps(self._json.get("normalizer")), *_steps(self._json.get("pre_tokenizer"))]

    @cached_property
    def kind(self) -> str | None:
        """`sentencepiece`, `gemma4`, one of SPLITTERS, or None for one that is not known."""
        if self._model["type"] != "BPE":
            return None
        if not self._has("ByteLevel"):
            return self._sentencepiece_kind if self._model["byte_fallback"] else None
        splits = tuple(filter(None, map(_split_of, self._steps)))
        return SPLITTERS.get((splits, self._model["ignore_merges"]))

    @property
    def is_exact(self) -> bool:
        """Whether llama.cpp tokenizes exactly as this tokenizer does.

        It only approximates the other kinds.
        """
        strips = any(token["lstrip"] or token["rstrip"] for token in self._json.get("added_tokens", ()))
        return self.kind not in (None, *_APPROXIMATED) and not strips

    @property
    def composes(self) -> bool:
        """Whether the tokenizer applies Unicode's NFC normalization."""
        return self._has("NFC")

    @property
    def adds_start(self) -> bool:
        """Whether llama.cpp should add a BOS.

        It would add one to conversations too, which had none in training unless the template writes it.
        """
        start = added_bos(self._tokenizer)
        return bool(start) and (self._rendered_chat or start).startswith(start)

    @property
    def drops_first_space(self) -> bool:
        """Whether llama.cpp must not add a space prefix.

        llama.cpp adds a space at the start and after every special token, or nowhere. A tokenizer that adds
        one only at the start adds none to a conversation that opens with a special token.
        """
        added = tuple(self._tokenizer.get_added_vocab())
        return self._has("Metaspace", prepend_scheme="first") and (self._rendered_chat or "").startswith(
            added
        )

    def model_name(self, name: str) -> str:
        """Returns `name`, changed where llama.cpp would draw a wrong conclusion from it.

        If and only if the name contains `phi3`, llama.cpp strips the spaces after special tokens, as Phi 3's
        tokenizer does. It then refuses a vocabulary that lacks Phi 3's tokens.
        """
        added = self._json["added_tokens"]
        has_phi3_tokens = {token["content"] for token in added} >= _PHI3_TOKENS
        if has_phi3_tokens and any(token["rstrip"] for token in added):
            return name if _PHI3_NAME.search(name) else f"{name} (phi3)"
        return _PHI3_NAME.sub(r"\1 3", name)

    def write(
        self, writer: GGUFWriter, size: int, generation_config: Any, template: str | None = None
    ) -> None:
        """Adds the tokenizer's metadata. `size` is the embedding's row count.

        `template` takes the place of the tokenizer's own chat template.
        """
        tokens, types = self._tokens(size)
        merges = self._model["merges"]
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        if self.kind == "sentencepiece":  # llama.cpp merges by highest score, and BPE by lowest rank
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            spaced = self._has("Prepend") or any(
                s.get("prepend_scheme", "never") != "never" for s in self._steps
            )
            writer.add_tokenizer_model("llama")
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
            writer.add_add_space_prefix(spaced and not self.drops_first_space)
        elif self.kind == "gemma4":
            writer.add_tokenizer_model("gemma4")
            writer.add_token_merges([" ".join(pair) for pair in merges])
            writer.add_add_space_prefix(False)
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(str(self.kind))
            # llama.cpp requires at least one merge. This one never applies: no byte maps to this character.
            writer.add_token_merges([" ".join(pair) for pair in merges] or ["▁ ▁"])

        self._write_special_tokens(writer, size, generation_config.eos_token_id)
        if generation_config.suppress_tokens:  # such as the placeholders of images
            writer.add_array("tokenizer.ggml.suppress_tokens", generation_config.suppress_tokens)
        self._write_chat_template(writer, template or self._tokenizer.chat_template)

    def _write_special_tokens(self, writer: GGUFWriter, size: int, ends: list[int]) -> None:
        tokenizer = self._tokenizer
        bos = tokenizer.bos_token_id if tokenizer.bos_token else next(iter(ends), None)
        end_setters = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        special_tokens = [
            (writer.add_bos_token_id, bos),
            (writer.add_unk_token_id, tokenizer.unk_token_id),
            (writer.add_pad_token_id, tokenizer.pad_token_id),
            *zip(end_setters, ends, strict=False),
        ]
        for add, token in special_tokens:
            if token is not None and token < size:
                add(token)
        writer.add_add_bos_token(self.adds_start)
        writer.add_add_eos_token(False)

    def _write_chat_template(self, writer: GGUFWriter, template: Any) -> None:
        if isinstance(template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        if template:
            writer.add_chat_template(template)
            if thinking_is_off(self._tokenizer):  # llama.cpp would turn it on, so `serve` must know
                writer.add_bool("trainready.thinking_is_off", True)

    def _tokens(self, size: int) -> tuple[list[str], list[TokenType]]:
        is_sentencepiece = self.kind == self._sentencepiece_kind
        known = {
            number: (
                text,
                TokenType.BYTE if is_sentencepiece and re.fullmatch("<0x..>", text) else TokenType.NORMAL,
            )
            for text, number in self._model["vocab"].items()
        }
        for token in self._json["added_tokens"]:
            text = token["content"]
            is_hidden = token["special"] and text not in self._visible_tokens
            kind = TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED
            if is_sentencepiece and set(text) == {"▁"}:  # llama.cpp matches Gemma's runs of spaces literally
                if not token["normalized"]:  # then spaces become this token only through merges
                    continue
                text = " " * len(text)
            known[token["id"]] = text, kind
        rows = [known.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(size)]
        return [text for text, _ in rows], [kind for _, kind in rows]

    def _has(self, kind: str, **values: object) -> bool:
        return any(step["type"] == kind and values.items() <= step.items() for step in self._steps)


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Flattens a normalizer or a pre-tokenizer into its steps."""
    if not part:
        return []
    if part["type"] != "Sequence":
        return [part]
    children = part.get("normalizers") or part.get("pretokenizers") or ()
    return [step for child in children for step in _steps(child)]


def _split_of(step: dict[str, Any]) -> str | None:
    """Returns the splitting rule of a step, as in the keys of `SPLITTERS`, or None if it does not split."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return _GPT2 if step["use_regex"] else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return _DIGITS
    if step["type"] == "NFC":
        return None
    return str(step.get("pattern", {}).get("Regex", step["type"]))

"""Chats with one model: streams its replies, and trims the history to fit the context."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import httpx
from msgspec import Struct

from trainready.core.errors import BadInput
from trainready.llamacpp.server import Server

HISTORY_SHARE = 0.75  # of the context; the rest is left for the answer
COMPARED_TOKENS = 512

Listener = Callable[[str, bool], None]
"""Takes the next piece of text, and whether it is the model's reasoning."""


Content = str | list[dict[str, Any]]
"""A message's text, or its parts."""


class Reply(Struct, kw_only=True):
    text: str = ""
    reasoning: str = ""
    finish: str = "interrupted"  # or `stop`, `length` (the limit that was asked for) or `context`
    prompt_tokens: int = 0  # those that had to be read, and were not cached
    prompt_tokens_per_second: float | None = None
    generated_tokens: int = 0
    generated_tokens_per_second: float | None = None


class Rejected(BadInput):
    """The server is running, but it refused or failed to answer this message."""


def sampling(
    temperature: float | None, max_tokens: int | None, *, compare: bool
) -> tuple[float | None, int | None]:
    """Returns the temperature and token limit. A comparison is greedy, and limited since it may never end."""
    return (temperature or 0.0, max_tokens or COMPARED_TOKENS) if compare else (temperature, max_tokens)


def _content(text: str, pictures: Sequence[str] = ()) -> Content:
    """Returns a message's content. Its pictures come first, as in training."""
    # A terminal in another encoding gives lone surrogates, which JSON cannot carry.
    text = text.encode(errors="replace").decode()
    if not pictures:
        return text
    parts: list[dict[str, Any]] = [{"type": "image_url", "image_url": {"url": url}} for url in pictures]
    return [*parts, {"type": "text", "text": text}]


def _text_and_pictures(messages: Sequence[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[str]]:
    """Returns the messages without their pictures, and the pictures' URLs."""
    without, pictures = [], []
    for message in messages:
        content = message["content"]
        if isinstance(content, list):
            pictures += [part["image_url"]["url"] for part in content if part["type"] == "image_url"]
            content = "\n".join(part["text"] for part in content if part["type"] == "text")
        without.append(message | {"content": content})
    return without, pictures


@dataclass
class Conversation:
    server: Server
    context: int
    system: str | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    turns: list[tuple[Content, str]] = field(default_factory=list)
    forgotten: int = 0  # how many old turns were dropped to fit the last question
    _picture_tokens: dict[int, int] = field(default_factory=dict, init=False)  # by the hash of each URL

    def ask(self, text: str, listener: Listener, pictures: Sequence[str] = ()) -> Reply:
        """Streams the answer to `listener`. `pictures` are data URLs.

        An exception stops it, and the partial answer stays in the history.
        """
        reply, kept, question = Reply(), self.turns, _content(text, pictures)
        try:
            while kept and self._is_too_long({"messages": self._messages(kept, question)}):
                kept = kept[1:]
            self._stream({"messages": self._messages(kept, question)}, reply, listener)
        except httpx.TransportError:
            raise self.server.failure() from None
        finally:
            if reply.text:
                self.forgotten = len(self.turns) - len(kept)
                self.turns = [*kept, (question, reply.text)]
        return reply

    def _messages(self, turns: list[tuple[Content, str]], question: Content) -> list[dict[str, Any]]:
        history = [("system", _content(self.system))] if self.system else []
        for asked, answered in turns:
            history += [("user", asked), ("assistant", answered)]
        return [{"role": role, "content": content} for role, content in [*history, ("user", question)]]

    def _is_too_long(self, request: dict[str, Any]) -> bool:
        messages, pictures = _text_and_pictures(request["messages"])
        prompt = self._post("/apply-template", request | {"messages": messages})["prompt"]
        tokens = self._text_tokens(prompt) + sum(map(self._tokens_of_picture, pictures))
        return tokens > self.context * HISTORY_SHARE

    def _post(self, path: str, request: dict[str, Any]) -> dict[str, Any]:
        return self._ok(self.server.client.post(path, json=request).json())

    def _text_tokens(self, text: str) -> int:
        return len(self._post("/tokenize", {"content": text})["tokens"])

    def _tokens_of_picture(self, url: str) -> int:
        """Returns how many tokens a picture takes, including the chat template's few for one message.

        `/tokenize` takes no pictures. But llama-server refuses a prompt that is beyond its context before
        it computes anything, and then gives the prompt's length.
        """
        if hash(url) not in self._picture_tokens:
            filler = " a" * self.context
            request = {"messages": [{"role": "user", "content": _content(filler, [url])}], "max_tokens": 1}
            answer = self.server.client.post("/v1/chat/completions", json=request).json()
            refused = answer.get("error", {}).get("n_prompt_tokens")
            total = refused or self._ok(answer)["usage"]["prompt_tokens"]
            self._picture_tokens[hash(url)] = total - self._text_tokens(filler)
        return self._picture_tokens[hash(url)]

    def _stream(
        self,
        request: dict[str, Any],
        reply: Reply,
        listener: Listener,
        changed: Callable[[], None] = lambda: None,
    ) -> None:
        options = {"temperature": self.temperature, "max_tokens": self.max_tokens}
        body = request | {"stream": True}
        body |= {name: value for name, value in options.items() if value is not None}
        with self.server.client.stream("POST", "/v1/chat/completions", json=body) as response:
            if response.is_error:
                self._ok(json.loads(response.read()))
            rest = b""
            for block in response.iter_bytes():  # iter_lines would also break at U+2028, inside the JSON
                *lines, rest = (rest + block).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        self._take(self._ok(json.loads(line[6:])), reply, listener)
                changed()

    def _take(self, event: dict[str, Any], reply: Reply, listener: Listener) -> None:
        for choice in event["choices"]:
            if thought := choice["delta"].get("reasoning_content"):
                reply.reasoning += thought
                listener(thought, True)
            if text := choice["delta"].get("content"):
                reply.text += text
                listener(text, False)
            reply.finish = choice["finish_reason"] or reply.finish
        if timings := event.get("timings"):
            reply.prompt_tokens, reply.generated_tokens = timings["prompt_n"], timings["predicted_n"]
            reply.prompt_tokens_per_second = timings["prompt_per_second"]
            # The first token is timed with the prompt, so a single token has no rate.
            has_rate = reply.generated_tokens > 1
            reply.generated_tokens_per_second = timings["predicted_per_second"] if has_rate else None
            if reply.finish == "length" and reply.generated_tokens != self.max_tokens:
                reply.finish = "context"

    def _ok(self, document: dict[str, Any]) -> dict[str, Any]:
        """Returns llama-server's document, or raises the error in it."""
        if not (error := document.get("error")):
            return document
        if error.get("type") == "exceed_context_size_error":
            message = (
                f"the message takes {error['n_prompt_tokens']:,} tokens, and the context {self.context:,}"
            )
            raise Rejected(message, hint="shorten it, or ask for a longer `--context` if the model has one")
        reason = str(error.get("message")).strip().rpartition("\n")[2][:300]
        hint = "leave out `--system`, if its chat template takes none" if self.system else "ask again"
        raise Rejected(f"the model could not answer: {reason}", hint=hint)

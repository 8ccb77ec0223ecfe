"""Puts the runtime's questions to a real llama-server."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trainready.core.errors import TrainreadyError
from trainready.llamacpp.build import LlamaCpp
from trainready.llamacpp.server import running
from trainready_runtime.core.protocol import MERGED_HINT, Reply

BEST = 16
Post = Callable[..., Any]


def query_server(
    llama: LlamaCpp, model: Path, adapter: Path | None, questions: dict[str, Any]
) -> tuple[list[Reply], list[str]]:
    """Its greedy answers, and warnings."""
    arguments = ["--model", str(model), "--ctx-size", "512", "--parallel", "1", "--jinja"]
    if adapter:  # it takes a list, as a row of CSV
        arguments += ["--lora", '"' + str(adapter).replace('"', '""') + '"']
    with ExitStack() as stack:
        warnings = []
        try:
            server = stack.enter_context(running(llama, arguments))
        except TrainreadyError as error:
            if not re.search("chat.template", error.message):
                raise
            server = stack.enter_context(running(llama, [*arguments, "--chat-template", "chatml"]))
            questions = questions | {"conversation": None}
            warnings.append(
                "llama.cpp cannot read the model's chat template, so llama-server starts with this file only "
                "when its `--chat-template-file` gives a plainer one"
            )

        def post(path: str, **body: object) -> Any:
            response = server.client.post(path, json=body)
            if not response.is_success:
                message = f"llama-server loads the export, but refuses `{path}`"
                raise TrainreadyError(message, details=response.text[:300], hint=MERGED_HINT)
            return response.json()

        warnings += [*_check_tokens(post, questions), *_check_chat(post, questions)]
        return [_reply(post, prompt, questions) for prompt in questions["prompts"]], warnings


def _check_tokens(post: Post, questions: dict[str, Any]) -> Iterator[str]:
    texts = questions["texts"]
    if not (wrong := [text for text, ids in texts if post("/tokenize", content=text)["tokens"] != ids]):
        return
    message = f"llama.cpp splits {len(wrong)} of {len(texts)} test texts otherwise than the model's tokenizer"
    if questions["exact"] or len(wrong) > len(texts) / 2:
        raise TrainreadyError(message, details=f"One is {wrong[0]!r}. Nothing was kept.", hint=MERGED_HINT)
    yield f"{message}, such as {wrong[0]!r}; it only approximates this kind of tokenizer"


def _check_chat(post: Post, questions: dict[str, Any]) -> Iterator[str]:
    if questions["conversation"]:
        messages, ids = questions["conversation"]
        prompt = post("/apply-template", messages=messages)["prompt"]
        if post("/tokenize", content=prompt, add_special=True)["tokens"] != ids:
            yield f"llama.cpp makes other tokens of a conversation than training did: {prompt[-200:]!r}"
    for text, token in questions["ends"]:
        forced = post("/completion", prompt=[token], n_predict=2, temperature=0, logit_bias=[[token, 1000]])
        if forced["stop_type"] != "eos":
            yield f"llama.cpp does not stop at the end token `{text}`; give it to your client as a stop word"


def _reply(post: Post, prompt: list[int], questions: dict[str, Any]) -> Reply:
    """A token a request, since the server gives no probabilities for one that ends within a character."""
    reply = Reply(tokens=list(prompt), best={})
    for _ in range(questions["answer_tokens"]):
        asked = {"n_predict": 1, "temperature": 0, "n_probs": BEST}
        # Forced onto a whole character, it reports all the same what it would have chosen.
        step = post("/completion", prompt=reply["tokens"], logit_bias=[[questions["letter"], 1000]], **asked)
        ranked = step["completion_probabilities"][0]["top_logprobs"]
        best = [(each["id"], each["logprob"] or 0.0) for each in ranked]
        reply["best"][str(len(reply["tokens"]))] = best
        reply["tokens"].append(best[0][0])
    return reply

"""Checks that an export computes the same as the trained model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trainready.core.errors import TrainreadyError
from trainready.llamacpp.build import LlamaCpp
from trainready.llamacpp.server import ChatTemplateError, running
from trainready_runtime.core.protocol import MERGED_HINT, Comparison, Reply

# In units of the spread of the trained model's logits; docs/guides/export.md has the measurements.
TOLERANCE = {"f32": 0.05, "f16": 0.05, "bf16": 0.05, "q8_0": 0.15}
QUANTISED_TOLERANCE = 0.9  # logits that are unrelated to the model's are off by 1 or more
WARNING_DEVIATION = 0.4
NEAR_TIE = 2  # in tolerances: each of two logits may be off by one
# The export counts as the base model if it is this much nearer to it than to the trained one. For rounding
# alone to do that, it would have to point within 45 degrees of the way back to the base.
NEARER_TO_BASE = 0.7
TOP_TOKENS = 16
_FINER_TYPE = {"q8_0": "f16", "f16": "f32", "bf16": "f32"}

Post = Callable[..., Any]


class AdapterLost(TrainreadyError):
    """Rounding has erased the adapter's change to the weights."""


class Deviates(TrainreadyError):
    """The export's logits are further from the trained model's than its type allows."""


def tolerance_of(kind: str | None, *, lossy: bool) -> float:
    return QUANTISED_TOLERANCE if lossy else TOLERANCE[kind or "bf16"]


def require_parity(comparison: Comparison, kind: str | None, *, lossy: bool) -> list[str]:
    """Raises unless the export is within the tolerance of its type. Returns warnings.

    `lossy` says that the conversion has already passed in f16, so that only the rounding is judged.
    """
    deviation, tolerance = comparison["deviation"], tolerance_of(kind, lossy=lossy)
    same = f"{comparison['same_tokens']} of {comparison['positions']} tokens are the trained model's"
    details = (
        f"{same}. Its logits are off by {deviation:.3g}, where {tolerance} is allowed. Nothing was kept."
    )
    base, effect = comparison["base_deviation"], comparison["adapter_effect"]
    if base is not None and base < NEARER_TO_BASE * deviation and not lossy:
        message = "the export answers like the base model: the adapter's change is lost"
        raise AdapterLost(message, details=details, hint="`--type f32` keeps the smallest changes")
    if deviation > tolerance or (comparison["worst_miss"] > NEAR_TIE * tolerance and not lossy):
        if deviation <= tolerance:
            details = (
                f"{same}, and one of the others is no near tie: the trained model ranks it "
                f"{comparison['worst_miss']:.3g} below its own choice, where {NEAR_TIE * tolerance:.3g} is "
                "allowed. Nothing was kept."
            )
        hint = "`--format adapter` or `merged` needs no GGUF"
        if kind != "f32":
            finer = _FINER_TYPE.get(kind or "bf16", "q8_0")
            hint = f"`--type {finer}` rounds less; {hint}"
        raise Deviates("the export does not answer like the trained model", details=details, hint=hint)
    warnings = []
    if deviation > WARNING_DEVIATION:
        warnings.append(f"{kind} costs this model much: only {same}; a larger `--type` keeps more")
    if effect is not None and effect < deviation:
        warnings.append(
            f"the adapter changes these test answers less than rounding to {kind or '16 bits'} does, "
            "so try it on your own prompts"
        )
    return warnings


def query_server(
    llama: LlamaCpp, model: Path, adapter: Path | None, questions: dict[str, Any]
) -> tuple[list[Reply], list[str]]:
    """Loads a GGUF file in llama-server, and returns its greedy completions and any warnings.

    `questions` holds the runtime's test prompts, and the tokens that the model's own tokenizer makes.
    """
    arguments = ["--model", str(model), "--ctx-size", "512", "--parallel", "1", "--jinja"]
    if questions["thinking_is_off"]:  # as `serve` does; llama-server's own default is on
        arguments += ["--reasoning", "off"]
    if adapter:  # `--lora` takes a list, quoted as a CSV row
        arguments += ["--lora", '"' + str(adapter).replace('"', '""') + '"']
    with ExitStack() as stack:
        warnings = []
        try:
            server = stack.enter_context(running(llama, arguments))
        except ChatTemplateError:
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
    """Compares llama.cpp's tokens with the model's. Raises on a serious difference, or yields a warning."""
    texts = questions["texts"]
    wrong = [text for text, ids in texts if post("/tokenize", content=text)["tokens"] != ids]
    if not wrong:
        return
    message = f"llama.cpp splits {len(wrong)} of {len(texts)} test texts otherwise than the model's tokenizer"
    if questions["exact"] or len(wrong) > len(texts) / 2:
        raise TrainreadyError(message, details=f"One is {wrong[0]!r}. Nothing was kept.", hint=MERGED_HINT)
    yield f"{message}, such as {wrong[0]!r}; it only approximates this kind of tokenizer"


def _check_chat(post: Post, questions: dict[str, Any]) -> Iterator[str]:
    """Yields a warning if llama.cpp applies the chat template differently, or misses an end token."""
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
    """Generates greedily, and collects the top log-probabilities at each position.

    It asks for one token a request, since the server omits them for a token that ends within a character.
    """
    reply = Reply(tokens=list(prompt), best={})
    for _ in range(questions["answer_tokens"]):
        sampling = {"n_predict": 1, "temperature": 0, "n_probs": TOP_TOKENS}
        # The bias forces a whole character. The reported probabilities are those before the bias.
        step = post(
            "/completion", prompt=reply["tokens"], logit_bias=[[questions["letter"], 1000]], **sampling
        )
        ranked = step["completion_probabilities"][0]["top_logprobs"]
        best = [(each["id"], each["logprob"] or 0.0) for each in ranked]
        reply["best"][str(len(reply["tokens"]))] = best
        reply["tokens"].append(best[0][0])
    return reply

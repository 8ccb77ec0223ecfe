"""Checks that an export computes the same as the trained model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from trainready.core.errors import TrainreadyError
from trainready.llamacpp.build import LlamaCpp
from trainready.llamacpp.server import ChatTemplateError, Server, running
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
F32_HINT = "`--type f32` keeps the smallest changes"
NO_GGUF_HINT = "`--format adapter` or `merged` needs no GGUF"
_FINER_TYPE = {"q8_0": "f16", "f16": "f32", "bf16": "f32"}

Post = Callable[..., Any]


class ParityCheck(Struct, frozen=True):
    """How closely the export's logits match the trained model's."""

    loaded_by: str  # `llama.cpp`, `transformers`, or `gguf` for the Python package
    positions: int
    same_tokens: int
    deviation: float
    tolerance: float

    @classmethod
    def of(cls, loaded_by: str, comparison: Comparison, tolerance: float) -> ParityCheck:
        counts = comparison["positions"], comparison["same_tokens"]
        return cls(loaded_by, *counts, comparison["deviation"], tolerance)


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
    if is_nearer_to_base(comparison) and not lossy:
        message = "the export answers like the base model: the adapter's change is lost"
        raise AdapterLost(message, details=summary(comparison, tolerance), hint=F32_HINT)
    message = "the export does not answer like the trained model"
    require_within(comparison, kind, tolerance, message, near_ties_only=not lossy)
    warnings = []
    if deviation > WARNING_DEVIATION:
        warnings.append(
            f"{kind} costs this model much: only {_same(comparison)}; a larger `--type` keeps more"
        )
    effect = comparison["adapter_effect"]
    if effect is not None and effect < deviation:
        warnings.append(
            f"the adapter changes these test answers less than rounding to {kind or '16 bits'} does, "
            "so try it on your own prompts"
        )
    return warnings


def is_nearer_to_base(comparison: Comparison) -> bool:
    base = comparison["base_deviation"]
    return base is not None and base < NEARER_TO_BASE * comparison["deviation"]


def require_within(
    comparison: Comparison, kind: str | None, tolerance: float, message: str, *, near_ties_only: bool = True
) -> None:
    """Raises if the logits deviate too far, or a top token differs where there was no near tie."""
    if comparison["deviation"] > tolerance:
        details = summary(comparison, tolerance)
    elif near_ties_only and comparison["worst_miss"] > NEAR_TIE * tolerance:
        details = (
            f"{_same(comparison)}, and one of the others is no near tie: the trained model ranks it "
            f"{comparison['worst_miss']:.3g} below its own choice, where {NEAR_TIE * tolerance:.3g} is "
            "allowed. Nothing was kept."
        )
    else:
        return
    hint = NO_GGUF_HINT
    if kind != "f32":
        hint = f"`--type {_FINER_TYPE.get(kind or 'bf16', 'q8_0')}` rounds less; {hint}"
    raise Deviates(message, details=details, hint=hint)


def summary(comparison: Comparison, tolerance: float) -> str:
    logits = f"Its logits are off by {comparison['deviation']:.3g}, where {tolerance:.3g} is allowed"
    return f"{_same(comparison)}. {logits}. Nothing was kept."


def _same(comparison: Comparison) -> str:
    return f"{comparison['same_tokens']} of {comparison['positions']} tokens are the trained model's"


@contextmanager
def serving(
    llama: LlamaCpp, model: Path, adapter: Path | None, options: list[str], *, thinking_is_off: bool
) -> Iterator[tuple[Server, bool]]:
    """Runs llama-server on an export. Yields it, and whether it could read the model's chat template."""
    arguments = ["--model", str(model), "--parallel", "1", "--jinja", *options]
    if thinking_is_off:  # as `serve` does; llama-server's own default is on
        arguments += ["--reasoning", "off"]
    if adapter:  # `--lora` takes a list, quoted as a CSV row
        arguments += ["--lora", '"' + str(adapter).replace('"', '""') + '"']
    with ExitStack() as stack:
        try:
            started = stack.enter_context(running(llama, arguments)), True
        except ChatTemplateError:
            started = stack.enter_context(running(llama, [*arguments, "--chat-template", "chatml"])), False
        yield started


def post_to(server: Server, path: str, **body: object) -> Any:
    response = server.client.post(path, json=body)
    if not response.is_success:
        message = f"llama-server loads the export, but refuses `{path}`"
        raise TrainreadyError(message, details=response.text[:300], hint=MERGED_HINT)
    return response.json()


def query_server(
    llama: LlamaCpp, model: Path, adapter: Path | None, questions: dict[str, Any]
) -> tuple[list[Reply], list[str]]:
    """Loads a GGUF file in llama-server, and returns its greedy completions and any warnings.

    `questions` holds the runtime's test prompts, and the tokens that the model's own tokenizer makes.
    """
    options, is_off = ["--ctx-size", "512"], questions["thinking_is_off"]
    with serving(llama, model, adapter, options, thinking_is_off=is_off) as (server, reads_template):
        post, warnings = partial(post_to, server), []
        if not reads_template:
            questions = questions | {"conversation": None}
            warnings.append(
                "llama.cpp cannot read the model's chat template, so llama-server starts with this file only "
                "when its `--chat-template-file` gives a plainer one"
            )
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
        best = ranked(step["completion_probabilities"][0])
        reply["best"][str(len(reply["tokens"]))] = best
        reply["tokens"].append(best[0][0])
    return reply


def ranked(step: dict[str, Any]) -> list[tuple[int, float]]:
    """Returns the top tokens of one step of a completion, with their log-probabilities."""
    return [(each["id"], each["logprob"] or 0.0) for each in step["top_logprobs"]]

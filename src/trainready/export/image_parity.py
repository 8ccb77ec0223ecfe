"""Checks that an export sees an image as the trained model does."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from trainready.export import parity
from trainready.llamacpp.build import LlamaCpp
from trainready.llamacpp.projector import Projector
from trainready_runtime.core.protocol import Comparison, Reply

_CONTEXT_MARGIN = 2  # llama.cpp may make more tokens of an image than the processor does
# The server reports no probabilities for a token that ends within a character, so the answer is kept ASCII.
_PLAIN_WORDS = "root ::= [A-Za-z ,.]{200}"
# Where llama.cpp's way with images is unknown, the export may be off by this share of its distance from
# the trained model's logits for another image.
SHARE_OF_OTHER_IMAGE = 0.5


def query_server(
    llama: LlamaCpp, model: Path, adapter: Path | None, projector: Path, question: dict[str, Any]
) -> tuple[Reply, int, list[str]]:
    """Shows llama-server the test image. Returns its reply, the prompt's length, and any warnings."""
    context = max(512, _CONTEXT_MARGIN * (question["prompt_tokens"] + question["answer_tokens"]))
    arguments = [*Projector.read(projector).arguments(), "--ctx-size", str(context), "--no-warmup"]
    is_off = question["thinking_is_off"]
    with parity.serving(llama, model, adapter, arguments, thinking_is_off=is_off) as (server, reads_template):
        post, marker = partial(parity.post_to, server), server.client.get("/props").json()["media_marker"]
        prompt = marker.join(question["around_image"])
        answer = post(
            "/completion",
            prompt={"prompt_string": prompt, "multimodal_data": [question["png"]]},
            n_predict=question["answer_tokens"],
            temperature=0,
            n_probs=parity.TOP_TOKENS,
            grammar=_PLAIN_WORDS,
        )
        warnings = list(_check_template(post, question, prompt, marker)) if reads_template else []
    steps = answer["completion_probabilities"]
    best = {str(number): parity.ranked(step) for number, step in enumerate(steps, 1)}
    return Reply(tokens=[step["id"] for step in steps], best=best), answer["tokens_evaluated"], warnings


def _check_template(post: parity.Post, question: dict[str, Any], expected: str, marker: str) -> Iterator[str]:
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{question['png']}"}}
    message = {"role": "user", "content": [image, {"type": "text", "text": question["text"]}]}
    prompt = post("/apply-template", messages=[message])["prompt"]
    if prompt != expected:
        theirs, ours = (text.replace(marker, "IMAGE")[-200:] for text in (prompt, expected))
        yield f"llama.cpp writes a message with an image as {theirs!r}, where training had {ours!r}"


def judge_reply(result: dict[str, Any], kind: str, lengths: tuple[int, int]) -> tuple[float, list[str]]:
    """Raises unless llama.cpp's reply is within its tolerance. Returns that tolerance, and warnings.

    `result` is that of the step `compare_image`. `lengths` are the prompt's, in llama.cpp and in training.
    """
    comparison, tolerance = result["comparison"], parity.tolerance_of(kind, lossy=False)
    tokens = "llama.cpp makes {} tokens of the test image's prompt, where training made {}".format(*lengths)
    moved = f"moves the logits by {result['deviation_as_trained']:.2g}"
    other_image = result["deviation_from_other_image"]
    if other_image is not None and comparison["deviation"] > tolerance:
        tolerance = max(tolerance, SHARE_OF_OTHER_IMAGE * other_image)
        require_parity(comparison, kind, tolerance)
        cause = "llama.cpp treats an image otherwise than training did" if result["same_length"] else tokens
        return tolerance, [f"{cause}, which {moved}; try the export on your own images"]
    if other_image is None and not result["same_length"]:
        raise parity.Deviates(tokens, details="Nothing was kept.", hint=parity.NO_GGUF_HINT)
    require_parity(comparison, kind, tolerance)
    if result["departure"] and result["deviation_as_trained"] > tolerance:
        departure = f"this build of llama.cpp {result['departure']}"
        return tolerance, [f"{departure}. That {moved} on the test image; the export's check allows for it"]
    return tolerance, []


def require_parity(comparison: Comparison, kind: str | None, tolerance: float) -> None:
    """Raises unless the export is within the tolerance, and has kept the adapter of the vision tower."""
    if parity.is_nearer_to_base(comparison):
        message = "the export sees like the base model: the adapter's change to the vision tower is lost"
        raise parity.AdapterLost(message, details=parity.summary(comparison, tolerance), hint=parity.F32_HINT)
    message = "the export does not answer about an image like the trained model"
    parity.require_within(comparison, kind, tolerance, message)

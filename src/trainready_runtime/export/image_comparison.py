"""Compares an export with the trained model on a prompt that holds an image."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from trainready_runtime.core.errors import as_failure
from trainready_runtime.core.protocol import Comparison, Reply
from trainready_runtime.data.processor import Processor
from trainready_runtime.data.traits import thinking_is_off
from trainready_runtime.export import comparison
from trainready_runtime.export.image_prompt import MARKER, QUESTION, ImagePrompt, draw, image_prompt
from trainready_runtime.export.parity_prompts import ANSWER_TOKENS
from trainready_runtime.export.vision import Vision
from trainready_runtime.models.gguf_projector import Departure

if TYPE_CHECKING:
    from PIL.Image import Image

_ANSWER = "There is a red circle, a blue square and a green triangle."


class ImageCheck:
    def __init__(self, vision: Vision) -> None:
        self._vision, self._trained = vision, vision.trained

    @cached_property
    def prompt(self) -> ImagePrompt:
        return image_prompt(self._vision)

    @cached_property
    def why_blind(self) -> str | None:
        """Says why the model cannot be given an image here, if it cannot."""
        if self._trained.text_only:
            return "its adapter was made for the language model alone"
        if not self._vision.processor_folder:
            return "its files have no image processor (`preprocessor_config.json`)"
        if not find_spec("PIL"):
            return "this environment lacks Pillow (`trainready install` brings it up to date)"
        try:
            _ = self.prompt
        except Exception as error:  # no processor may stop the export of a model that was tuned on text
            return as_failure(error).cause
        return None

    def question(self) -> dict[str, Any]:
        """Returns what the manager asks llama.cpp."""
        prompt, png = self.prompt, io.BytesIO()
        prompt.image.save(png, "PNG")
        marked, tokenizer = prompt.marked, self._trained.tokenizer
        if self._trained.vocabulary.adds_start:
            marked = marked.removeprefix(tokenizer.bos_token)
        return {
            "png": base64.b64encode(png.getvalue()).decode(),
            "text": QUESTION,
            "around_image": marked.split(MARKER),
            "prompt_tokens": len(self._encode(prompt.expanded)),
            "answer_tokens": ANSWER_TOKENS,
            "thinking_is_off": thinking_is_off(tokenizer),
        }

    def compare_reply(self, reply: Reply, prompt_tokens: int, tolerance: float) -> dict[str, Any]:
        """Compares llama.cpp's reply with the trained model, which it read `prompt_tokens` to give.

        If they differ, it looks for the known departure of llama.cpp that best explains the difference.
        """
        model, answer = self._trained.reference, reply["tokens"]

        def deviation(logits: Tensor) -> float:
            return comparison.measure([reply], logits)["deviation"]

        def same_length(departure: Departure) -> bool:
            return len(self._encode(departure.prompt(self.prompt.expanded))) == prompt_tokens

        best = as_trained = Departure()
        logits = trained_logits = self._logits(model, answer)
        is_as_trained = same_length(best) and deviation(logits) <= tolerance / 2  # well within the limit
        for departure in [] if is_as_trained else filter(same_length, self._departures()):
            candidate = self._logits(model, answer, departure)
            if not same_length(best) or deviation(candidate) < deviation(logits):
                best, logits = departure, candidate

        other_deviation = None
        if not self._vision.mapping:  # nothing is known of how llama.cpp treats this family's images
            other = draw(self.prompt.image.size, other=True)
            other_deviation = deviation(self._logits(model, answer, image=other))
        return {
            "comparison": comparison.measure([reply], logits, self._without_tower_adapter(answer, best)),
            "same_length": same_length(best),
            "departure": None if best is as_trained else best.description,
            "deviation_as_trained": deviation(trained_logits),
            "deviation_from_other_image": other_deviation,
        }

    def compare_model(self, exported: Any, processor: Processor) -> Comparison:
        """Compares an export that transformers has loaded, and that has this processor."""
        answer = self._encode(_ANSWER)
        tokens = processor.encode(self.prompt.rendered, [self.prompt.image])
        inputs = _inputs(processor, tokens + answer[:-1], self.prompt.image)
        with self._tower_in_fp32(exported):
            replies = comparison.replies_from(_last_logits(exported, inputs, len(answer))[None], [answer])
        trained = self._logits(self._trained.reference, answer)
        return comparison.measure(replies, trained, self._without_tower_adapter(answer, Departure()))

    def _departures(self) -> list[Departure]:
        mapping, images = self._vision.mapping, self._vision.processor.image_processor
        return mapping.departures(self._trained.config, images) if mapping else []

    def _encode(self, text: str) -> list[int]:
        return list(self._trained.tokenizer.encode(text, add_special_tokens=False))

    def _logits(
        self, model: Any, answer: list[int], departure: Departure | None = None, image: Image | None = None
    ) -> Tensor:
        """Returns the logits from which each token of the answer is chosen."""
        departure = departure or Departure()
        tokens = self._encode(departure.prompt(self.prompt.expanded)) + answer[:-1]
        inputs = _inputs(self._vision.processor, tokens, image or self.prompt.image)
        inputs = departure.inputs(self._trained.config, inputs)
        with self._tower_in_fp32(model), departure.patch(_without_peft(model), inputs):
            return _last_logits(model, inputs, len(answer))

    def _without_tower_adapter(self, answer: list[int], departure: Departure) -> Tensor | None:
        """Returns the logits of an export that has the decoder's adapter, and has lost the tower's."""
        if not self._vision.adapts_tower:
            return None
        model = self._trained.reference
        layers = [
            layer
            for name, layer in model.get_base_model().named_modules()
            if isinstance(layer, BaseTunerLayer) and not self._trained.is_text_weight(name)
        ]
        for layer in layers:
            layer.enable_adapters(False)
        try:
            return self._logits(model, answer, departure)
        finally:
            for layer in layers:
                layer.enable_adapters(True)

    @contextmanager
    def _tower_in_fp32(self, model: Any) -> Iterator[None]:
        """Keeps the tower in fp32, since it casts its inputs to the dtype of weights that are not loaded."""
        parameters = _without_peft(model).named_parameters()
        stored = {each: each.data for name, each in parameters if self._vision.is_vision_weight(name)}
        for parameter in filter(torch.is_floating_point, stored):
            parameter.data = parameter.data.float()
        try:
            yield
        finally:
            for parameter, data in stored.items():
                parameter.data = data


def _without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "peft_config") else model


def _inputs(processor: Processor, tokens: list[int], image: Image) -> dict[str, Any]:
    ids = torch.tensor([tokens])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **processor.model_inputs([image])}
    if processor.token_type_key:
        inputs[processor.token_type_key] = (ids == processor.image_token_id).long()
    return inputs


@torch.no_grad()
def _last_logits(model: Any, inputs: dict[str, Any], count: int) -> Tensor:
    logits: Tensor = model(**inputs, use_cache=False, logits_to_keep=count).logits
    return logits[0, -count:].float()

"""Loads what a run has saved, to generate text with transformers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch
from peft import PeftModel
from transformers import BatchFeature, GenerationConfig

from trainready_kernels import reference_operations
from trainready_runtime.backends.images.inputs import ImageSource
from trainready_runtime.core.devices import DTYPE_NAMES, Compute, forked_rng
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.content import read_content
from trainready_runtime.data.image_places import as_parts
from trainready_runtime.data.image_sources import ImageStore
from trainready_runtime.data.processor import Processor, has_processor
from trainready_runtime.data.reading import Part
from trainready_runtime.data.records import BadRow
from trainready_runtime.models.hub import ModelFiles, fetch_weights, find_model
from trainready_runtime.models.loading import load_tokenizer
from trainready_runtime.ops.attention import Attention
from trainready_runtime.train.builder import ModelBuilder
from trainready_runtime.train.setup import Hardware

if TYPE_CHECKING:  # an environment that an earlier release built lacks Pillow
    from PIL.Image import Image

Prompt = str | Sequence[Mapping[str, Any]]


class TrainedModel:
    """A run's result or checkpoint, in the precision that it was trained in."""

    def __init__(self, folder: Path, settings: Settings, plan: Mapping[str, Any], hardware: Hardware) -> None:
        trust, device = settings.trust_remote_code, hardware.world.device
        files = find_model(
            settings.model,
            _ignore,
            trust_remote_code=trust,
            revision=plan["model_revision"],
            already_trained=True,
        )
        fetch_weights(files, _ignore)
        dtypes = {name: dtype for dtype, name in DTYPE_NAMES.items()} | {"fp8": torch.bfloat16}
        compute = Compute(device, dtypes[plan["precision"]], "fused_attention" not in hardware.disabled)
        self.settings, self.dtype = settings, compute.dtype
        self.tokenizer = load_tokenizer(ModelFiles(str(folder), folder, None), trust_remote_code=trust)
        self._processor_folder = folder if has_processor(folder) else files.folder
        builder = ModelBuilder(
            files, settings, compute, reference_operations(), Attention(), "generic", plan["four_bit"]
        )
        if "images" in plan["data"]:  # which kept the tower in 16 bits
            builder = replace(builder, images=ImageSource(self._processor))
        with forked_rng(device):  # adding adapters seeds torch
            self.model = builder.load(folder).eval()
        self.uses_template = plan["data"]["template"] != "none"
        self.end_tokens = self.model.generation_config.eos_token_id or self.tokenizer.eos_token_id
        if (folder / "generation_config.json").is_file():  # it has the template's end-of-turn tokens too
            self.end_tokens = GenerationConfig.from_pretrained(folder).eos_token_id

    def generate(self, prompt: Prompt, max_new_tokens: int, temperature: float) -> str:
        """Returns the completion of a text, or of messages and their images. Temperature 0 is greedy."""
        inputs = BatchFeature(self._inputs(prompt)).to(self.model.device)
        tokens = inputs["input_ids"]
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        output = self.model.generate(
            **inputs,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=max_new_tokens,
            eos_token_id=self.end_tokens,
            pad_token_id=self.tokenizer.eos_token_id,
            **sampling,
        )
        return str(self.tokenizer.decode(output[0, tokens.shape[1] :], skip_special_tokens=True))

    def _inputs(self, prompt: Prompt) -> dict[str, Any]:
        if isinstance(prompt, str) and not self.uses_template:
            return {"input_ids": self.tokenizer(prompt, return_tensors="pt")["input_ids"]}
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        messages, images = _take_images(messages, fetch=self.settings.fetch_images)
        text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        if not images:
            return {
                "input_ids": self.tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
            }
        source = ImageSource(self._processor)
        if text.count(self._processor.placeholder) != len(images):
            cause = f"the chat template does not write `{self._processor.placeholder}` once for each image"
            raise Failure(cause, blame="input", hint="put the images in user messages, and that text in none")
        tokens = torch.tensor(self._processor.encode(text, images))
        pixels = source.pixel_inputs(images, self.dtype)
        base = self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model
        return {"input_ids": tokens[None], **source.forward_inputs(base, tokens, pixels)}

    @cached_property
    def _processor(self) -> Processor:
        if not has_processor(self._processor_folder):
            cause = f"the prompt has an image, and `{self.settings.model}` reads only text"
            raise Failure(cause, blame="input", hint="leave the image out")
        return Processor(self._processor_folder, self.tokenizer, None, self.settings.trust_remote_code)


def _take_images(
    messages: Sequence[Mapping[str, Any]], *, fetch: bool
) -> tuple[list[Mapping[str, Any]], list[Image]]:
    """Returns the messages with only the images' places left in them, and the images in their order."""
    result, images = [], []
    for message in messages:
        parts = message.get("content")
        if not isinstance(parts, list):
            result.append(message)
            continue
        try:
            content = read_content(parts, message["role"], "a message")
            images += [_opened(image, fetch=fetch) for image in content.images]
        except BadRow as error:
            raise error.at("the prompt") from error
        result.append({**message, "content": as_parts(content.text)} if content.images else message)
    return result, images


def _opened(image: Any, *, fetch: bool) -> Image:
    """Opens one of Pillow's images, or an image in any form that training data may have."""
    from PIL.Image import Image

    from trainready_runtime.core.image_decoding import as_seen

    if isinstance(image, Image):
        return as_seen(image)
    with TemporaryDirectory() as folder:
        store, here = ImageStore(Path(folder), fetch=fetch), Part("the prompt", lambda: iter(()))
        return store.add(str(image) if isinstance(image, Path) else image, here).open()


def _ignore(message: str) -> None:
    pass

"""A model's own processor at one image size: the tokens that stand for an image, and its pixel inputs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.data.image_sizes import FixedSize, Sizing, default_size, known_sizing
from trainready_runtime.data.images import StoredImage
from trainready_runtime.data.processor_files import (
    has_processor,
    load_processor,
    save_processor,
    saved_image_size,
)
from trainready_runtime.data.tokens import Tokenizer, token_ids

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

__all__ = ["Processor", "has_processor", "saved_image_size"]

_TOKEN_TYPE_KEYS = ("mm_token_type_ids", "token_type_ids")
_TEXT_KEYS = ("input_ids", "attention_mask", "labels", *_TOKEN_TYPE_KEYS)
_MAX_CACHED_SIZES = 4096


class Processor:
    """Without `image_size`, a folder that `save` wrote keeps its size, and any other gets the default."""

    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        image_size: int | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self._folder, self._tokenizer = folder, tokenizer
        self._processor = load_processor(folder, tokenizer, trust_remote_code=trust_remote_code)
        if not getattr(self._processor, "image_token", None):
            raise self._unsupported("has no token that stands for an image")
        self.placeholder = str(self._processor.image_token)  # what the chat template writes for an image
        self.image_token_id = int(self._processor.image_token_ids[0])  # what the image's features replace
        self.chat_template = self._processor.chat_template
        self._expansions: dict[Hashable, str] = {}

        trained_size = saved_image_size(folder)
        size = image_size or trained_size or default_size(self.image_processor)
        try:
            known = known_sizing(self.image_processor, size, as_saved=size == trained_size)
            self.sizing = known or self._probe(size)
            outputs = self._call(self.placeholder, [_blank(64, 64)], self.sizing.settings())
        except Exception as error:  # there are many processors, and each may need other arguments
            raise self._unsupported(f"fails on a plain image: {describe(error)}") from error
        self.token_type_key = next((key for key in _TOKEN_TYPE_KEYS if key in outputs), None)

    @property
    def image_size(self) -> int:
        return self.sizing.size

    @property
    def image_processor(self) -> Any:
        """transformers' own image processor, with the settings of the folder that it was loaded from."""
        return self._processor.image_processor

    @property
    def marker(self) -> str:
        """What a chat template must write for an image. Qwen's processor leaves the delimiters to it."""
        start, end = (getattr(self._processor, f"vision_{side}_token", "") for side in ("start", "end"))
        return f"{start}{self.placeholder}{end}"

    def smaller_size(self) -> int | None:
        """Returns the next size to try when memory is short, or None if none would help."""
        return self.sizing.smaller_size()

    def expansion(self, image: StoredImage | Image) -> str:
        """Returns the text that replaces this image's placeholder. Only the image's size matters."""
        key = self.sizing.token_key(image.width, image.height)
        if key not in self._expansions:
            if len(self._expansions) >= _MAX_CACHED_SIZES:
                self._expansions.clear()
            self._expansions[key] = self._expand_one(_blank(image.width, image.height))
        return self._expansions[key]

    def expand(self, text: str, images: Sequence[StoredImage | Image]) -> str:
        """Replaces each placeholder in a rendered prompt by its image's tokens."""
        first, *rest = text.split(self.placeholder)
        return first + "".join(
            self.expansion(image) + after for image, after in zip(images, rest, strict=True)
        )

    def encode(self, text: str, images: Sequence[StoredImage | Image]) -> list[int]:
        return token_ids(self._tokenizer, self.expand(text, images))

    def require_own_tokens(self, text: str, count: int) -> None:
        """Raises unless `encode` equals the processor itself, for a prompt with `count` images.

        We expand each image on its own, which would miss a processor that numbers them or adds other text.
        """
        image = _blank(96, 64)
        theirs = self._call(text, [self._prepared(image)] * count, self._settings_for(image))
        if list(theirs["input_ids"][0]) != self.encode(text, [image] * count):
            raise self._unsupported("changes the text around the images")

    def model_inputs(self, images: Sequence[StoredImage | Image]) -> dict[str, Tensor]:
        """Returns what the processor gives the model for one prompt with these images, but for the text."""
        import torch

        opened = [self._prepared(image) for image in images]
        settings = [self._settings_for(image) for image in opened]
        if all(each == settings[0] for each in settings):
            return self._pixel_inputs(opened, settings[0])
        # Only Qwen's settings differ between images, and its inputs are flat lists of patches and grids.
        inputs = [self._pixel_inputs([image], each) for image, each in zip(opened, settings, strict=True)]
        return {key: torch.cat([each[key] for each in inputs]) for key in inputs[0]}

    def save(self, folder: Path) -> list[str]:
        """Saves the processor with its size, and returns the files' names. The tokenizer is saved apart."""
        return save_processor(self._folder, folder, self.image_size, self.sizing.settings_to_save())

    def _pixel_inputs(self, images: list[Image], settings: dict[str, Any]) -> dict[str, Tensor]:
        outputs = self._call(self.placeholder * len(images), images, settings, return_tensors="pt")
        return {key: value for key, value in outputs.items() if key not in _TEXT_KEYS}

    def _expand_one(self, image: Image) -> str:
        return self._replacement(self._prepared(image), self._settings_for(image))

    def _replacement(self, image: Image, settings: dict[str, Any]) -> str:
        outputs = self._call(self.placeholder, [image], settings, return_text_replacement_offsets=True)
        if replacements := outputs.get("text_replacement_offsets", [[]])[0]:
            return str(replacements[0]["replacement"])
        # Not every processor reports what it wrote.
        text = str(self._tokenizer.decode(outputs["input_ids"][0], clean_up_tokenization_spaces=False))
        return text.replace(self._tokenizer.bos_token or "", "")  # Mllama's adds one to a text that lacks it

    def _probe(self, size: int) -> Sizing:
        """Finds out whether an image's size changes its tokens."""
        if self._replacement(_blank(64, 64), {}) != self._replacement(_blank(1536, 768), {}):
            return Sizing(size)
        image_processor = self._processor.image_processor
        sides = dict(
            getattr(image_processor, "crop_size", None) or getattr(image_processor, "size", None) or {}
        )
        return FixedSize(max(filter(None, sides.values()), default=size))

    def _prepared(self, image: StoredImage | Image) -> Image:
        from trainready_runtime.core.image_decoding import shrink

        opened = image.open() if isinstance(image, StoredImage) else image
        return shrink(opened, self.image_size) if self.sizing.shrinks_first else opened

    def _settings_for(self, image: Image) -> dict[str, Any]:
        return self.sizing.settings() | self.sizing.settings_for(image.width, image.height)

    def _call(self, text: str, images: list[Image], settings: dict[str, Any], **options: Any) -> Any:
        # Padding would change the tokenizer's state, and `model_inputs` is called from several threads.
        options |= {"add_special_tokens": False, "padding": False}
        return self._processor(text=[text], images=[images], **settings, **options)

    def _unsupported(self, problem: str) -> Failure:
        cause = f"this model cannot be trained on images: its `{type(self._processor).__name__}` {problem}"
        return Failure(cause, blame="input", hint="take another image-text model, such as Qwen3.5 or Gemma 4")


def _blank(width: int, height: int) -> Image:
    from PIL import Image

    return Image.new("RGB", (width, height))

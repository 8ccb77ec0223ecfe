"""Gives a conversation its images, and replaces their placeholders by the processor's tokens."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.image_columns import RowImages
from trainready_runtime.data.image_places import MARKER, PLACE, count_error, place_images
from trainready_runtime.data.image_sizes import Sizing
from trainready_runtime.data.image_sources import ImageStore
from trainready_runtime.data.images import StoredImage
from trainready_runtime.data.messages import Chat, Message, is_trained
from trainready_runtime.data.processor import Processor
from trainready_runtime.data.processor_files import has_processor, has_vision_tower, media_tokens
from trainready_runtime.data.reading import Part
from trainready_runtime.data.records import BadRow, input_error
from trainready_runtime.data.templates import Template, built_in_with_images, shows_images
from trainready_runtime.data.tokens import MarkedText, PlacedImage, Tokenizer
from trainready_runtime.data.unused import columns_flag

_MODEL_HINT = "take an image-text model, such as `Qwen/Qwen3.5-4B` or `HuggingFaceTB/SmolVLM-256M-Instruct`"


@dataclass(frozen=True)
class ImageOptions:
    model_folder: Path  # has the processor's files
    scratch: Path  # for embedded and downloaded images
    size: int | None = None  # None for the processor's default


class TemplateChanged(Exception):
    """The tokenizer has been given a template that shows images, so the data must be read again."""


class ImageFormatter:
    """Loads the processor at the first image, so that a run on text needs neither it nor Pillow."""

    def __init__(self, options: ImageOptions | None, tokenizer: Tokenizer, settings: Settings) -> None:
        self._options, self._tokenizer, self._settings = options, tokenizer, settings
        self._media_tokens = media_tokens(options.model_folder, tokenizer) if options else []
        self.is_supported = bool(options and has_processor(options.model_folder))
        self._store: ImageStore | None = None
        self._checked_counts: set[int] = set()
        self.processor: Processor | None = None

    def attach(self, chat: Chat, found: RowImages, part: Part) -> Chat:
        """Returns the conversation with each image as a `StoredImage`, in the message that shows it."""
        messages = chat.messages
        in_parts = images_of(messages)
        if not in_parts and not found.listed:
            return chat
        store = self._start(found.columns)
        listed = [store.add(image, part) for image in found.listed]
        if not in_parts:
            if not any(message["role"] == "user" for message in messages):
                raise BadRow("the row has an image, and no user turn to show it in")
            return Chat(place_images(messages, listed), chat.tools)

        # A part with no image of its own takes the next one from the column.
        unfilled = sum(image is None for image in in_parts)
        if unfilled and unfilled != len(listed):
            raise count_error(unfilled, len(listed))
        remaining = iter(listed)

        def filled(message: Message) -> Message:
            images = [
                next(remaining) if each is None else store.add(each, part) for each in message["images"]
            ]
            return message | {"images": images}

        messages = [filled(message) if "images" in message else message for message in messages]
        if not {image.digest for image in listed} <= {image.digest for image in images_of(messages)}:
            problem = f"the column `{found.columns[0]}` has an image that the messages do not show"
            raise BadRow(
                problem, f"leave it out with {columns_flag(self._settings, 'ignore', found.columns)}"
            )
        return Chat(messages, chat.tools)

    def require_no_media_token(self, value: Any) -> None:
        """Rejects text that spells one of the tokens which the model replaces by an image's features."""
        if not self._media_tokens:
            return
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        if found := re.search("|".join(map(re.escape, self._media_tokens)), text):
            problem = f"the text has `{found[0]}` where there is no image, and the model reserves that token"
            hint = f"give the row its image, with `{MARKER}` for its place in a user turn, or reword the text"
            raise BadRow(problem, hint)

    def expand(self, texts: list[MarkedText], chat: Chat) -> list[MarkedText]:
        """Expands the examples of a conversation. Each shows the images before its last answer."""
        if not chat.has_images:
            return texts
        assert self.processor
        expanded = [self._expanded(marked, images_of(chat.messages), self.processor) for marked in texts]
        # A template that drops an image would shift the later ones to wrong places.
        messages = chat.messages
        ends = [index for index, message in enumerate(messages) if is_trained(message)]
        if not any(marked.spans for marked in texts):  # a prompt
            ends = [len(messages)]
        expected = [len(images_of(messages[:end])) for end in ends]
        shown = {len(marked.images) for marked in expanded if marked.text}
        if shown and not (shown <= set(expected) and expected[-1] in shown):
            hint = "put the images in user turns, or give a template that shows them with `--chat-template`"
            raise BadRow("the chat template leaves out an image", hint)
        return expanded

    def notices(self) -> list[str]:
        asked = self._settings.image_size
        if not self.processor:
            if asked or self._settings.fetch_images:
                return ["the data has no images, so `--image-size` and `--fetch-images` do nothing"]
            return []
        size = self.processor.image_size
        if asked and size > asked:
            return [f"`--image-size {asked}` cannot apply: this model takes images at {size} pixels or more"]
        if type(self.processor.sizing) is Sizing:
            return [
                f"images are scaled down to {size} pixels, which this model's processor has no known setting "
                "for: scale them down likewise when you use the trained model"
            ]
        return []

    def _expanded(self, marked: MarkedText, images: list[StoredImage], processor: Processor) -> MarkedText:
        first, *rest = marked.text.split(processor.placeholder)
        if len(rest) > len(images):
            raise BadRow(
                f"the chat template writes `{processor.placeholder}` more often than there are images"
            )
        text, placed = first, []
        growth: list[tuple[int, int]] = []  # each placeholder's position, and how much longer it became
        position = len(first)
        for image, after in zip(images, rest, strict=False):
            expansion = self._expansion(image, processor)
            # Line breaks around an image may merge with those of the text into one token.
            start = len(text) + len(expansion) - len(expansion.lstrip())
            placed.append(PlacedImage(image, start, start + len(expansion.strip())))
            growth.append((position, len(expansion) - len(processor.placeholder)))
            text += expansion + after
            position += len(processor.placeholder) + len(after)
        if rest and len(rest) not in self._checked_counts:
            processor.require_own_tokens(marked.text, len(rest))
            self._checked_counts.add(len(rest))

        def moved(offset: int) -> int:
            return offset + sum(added for at, added in growth if at < offset)

        return MarkedText(text, [(moved(start), moved(end)) for start, end in marked.spans], tuple(placed))

    def _expansion(self, image: StoredImage, processor: Processor) -> str:
        try:
            expansion = processor.expansion(image)
        except ValueError as error:  # such as Qwen's limit on the aspect ratio
            problem = f"the model's processor rejects `{image.name}` ({image.width}x{image.height})"
            raise BadRow(f"{problem}: {describe(error)}", "crop or pad the image") from error
        processor.sizing.see(image.width, image.height)
        return expansion

    def _start(self, columns: list[str]) -> ImageStore:
        """Loads the processor, or says why this model cannot take images."""
        if self._store:
            return self._store
        options, settings = self._options, self._settings
        if not options or not self.is_supported:
            raise self._no_processor_error(columns)
        if not find_spec("PIL"):
            cause = "images need Pillow, which this environment lacks"
            raise Failure(cause, blame="machine", hint="`trainready install` brings it up to date")
        self.processor = Processor(
            options.model_folder, self._tokenizer, options.size, settings.trust_remote_code
        )
        if not settings.chat_template and (template := self._better_template(self.processor)):
            self._tokenizer.chat_template = template
            raise TemplateChanged
        image_token = self._tokenizer.convert_ids_to_tokens(self.processor.image_token_id)
        self._media_tokens += [self.processor.placeholder, image_token]
        self._store = ImageStore(options.scratch, fetch=settings.fetch_images)
        return self._store

    def _better_template(self, processor: Processor) -> str | None:
        """Returns a template that shows images, if the tokenizer's own does not."""
        template = Template.of(self._tokenizer)
        if shows_images(template, processor.placeholder):
            return None
        own = processor.chat_template  # older models keep theirs for images apart from the tokenizer's
        if isinstance(own, str):
            template = replace(template, sources={"default": own})
            if shows_images(template, processor.placeholder):
                return own
        return built_in_with_images(self._tokenizer, processor.marker)

    def _no_processor_error(self, columns: list[str]) -> Failure:
        model = self._settings.model
        if self._options and has_vision_tower(self._options.model_folder):
            cause = f"the row has an image, and `{model}` comes without its image processor"
            return input_error(
                cause, "copy `preprocessor_config.json` and `processor_config.json` from its base"
            )
        hint = _MODEL_HINT
        if columns:
            hint += f"; or train on the text alone with {columns_flag(self._settings, 'ignore', columns)}"
        return input_error(f"the row has an image, and `{model}` takes only text", hint)


def images_of(messages: list[Message]) -> list[Any]:
    return [image for message in messages for image in message.get("images", ())]


def require_text_answers(chat: Chat) -> None:
    """Rejects an image in an answer, and a stray `PLACE`, which only broken Unicode in nested JSON gives."""
    for message in chat.messages:
        if message["role"] == "assistant" and "images" in message:
            raise BadRow("an answer has an image, and only text is trained", "move the image to a user turn")
        if message["content"].count(PLACE) != len(message.get("images", ())):
            raise BadRow("the text holds half of a Unicode character, such as a lone `\\ud800`")

"""Finds a row's images, and gives them to its conversation."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.columns import normalize_name, parse_mapping
from trainready_runtime.data.content import as_text, is_parts
from trainready_runtime.data.folders import is_metadata_file
from trainready_runtime.data.image_columns import RowImages, is_named_image, split_images
from trainready_runtime.data.image_lookahead import checked_ahead
from trainready_runtime.data.image_paths import URL
from trainready_runtime.data.image_places import MARKER, PLACE, count_error, place_images
from trainready_runtime.data.image_sizes import Sizing
from trainready_runtime.data.image_sources import ImageStore, is_at_hand
from trainready_runtime.data.image_tokens import ImageExpander
from trainready_runtime.data.images import StoredImage
from trainready_runtime.data.messages import Chat, Message, images_of, is_messages, turns
from trainready_runtime.data.processor import Processor
from trainready_runtime.data.processor_files import has_processor, has_vision_tower, media_tokens
from trainready_runtime.data.reading import Part
from trainready_runtime.data.records import BadRow, Record, check_limits, input_error
from trainready_runtime.data.templates import Template, built_in_with_images, shows_images
from trainready_runtime.data.tokens import MarkedText, Tokenizer
from trainready_runtime.data.unused import columns_flag

_MODEL_HINT = "take an image-text model, such as `Qwen/Qwen3.5-4B` or `HuggingFaceTB/SmolVLM-256M-Instruct`"
_INLINE_PATH = re.compile(r"<img>[^<>]{1,2000}</img>")  # as in the first Qwen-VL's data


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
        self._mapping = parse_mapping(settings.columns)
        self._store: ImageStore | None = None
        self._has_stored = False
        self._expander: ImageExpander | None = None
        self.processor: Processor | None = None

    def checked_ahead(self, records: Iterable[tuple[Part, Record]]) -> Iterator[tuple[Part, Record]]:
        """Yields the records. From the first image on, it checks the next rows' images meanwhile."""
        remaining = iter(records)
        for record in remaining:
            yield record
            if self._store:
                yield from checked_ahead(remaining, self._expected_images, self._store.add)

    def _expected_images(self, part: Part, record: Record) -> list[Any]:
        if not isinstance(record.content, dict):
            return []
        ignored = self._mapping.get("ignore", ())
        try:
            check_limits(record.content)
            found = self.find(record.content, part)
            cells = [cell for column, cell in found.rest.items() if normalize_name(column) not in ignored]
            chats = [turns(cell, "user") for cell in cells if is_messages(cell) or is_parts(cell)]
        except (BadRow, Failure):  # reported when the row's turn comes
            return []
        return found.listed + [image for messages in chats for image in images_of(messages) if image]

    def find(self, row: dict[str, Any], part: Part) -> RowImages:
        """Takes the images out of a row's columns."""
        found = split_images(row, self._mapping, is_metadata=is_metadata_file(part.name))
        if self.is_supported or self._needs_images(found, part):
            return found
        return RowImages([], [], row)

    def _needs_images(self, found: RowImages, part: Part) -> bool:
        """Tells a task about images from text that only refers to some, as a catalogue's `image_url` does."""
        if not found.listed:
            return False
        if "image" in self._mapping or self._settings.fetch_images or MARKER in as_text(found.rest):
            return True
        if is_named_image(found.columns[0]) and not URL.match(str(found.listed[0])):
            return True
        return any(is_at_hand(image, part) for image in found.listed)

    def attach(self, chat: Chat, found: RowImages, part: Part) -> Chat:
        """Returns the conversation with each image as a `StoredImage`, in the message that shows it."""
        messages = chat.messages
        in_parts = images_of(messages)
        if not in_parts and not found.listed:
            return chat
        store = self._start(found.columns)
        listed = self._stored(store, found, part)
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

    def _stored(self, store: ImageStore, found: RowImages, part: Part) -> list[StoredImage]:
        """Stores the images of a row's columns. If the very first fails, the data may be meant as text."""
        try:
            images = [store.add(image, part) for image in found.listed]
        except (BadRow, Failure) as error:
            if not self._has_stored:
                error.hint = f"{error.hint}; {self._text_only_hint(found.columns)}"
            raise
        self._has_stored = True
        return images

    def _text_only_hint(self, columns: list[str]) -> str:
        return f"or train on the text alone with {columns_flag(self._settings, 'ignore', columns)}"

    def require_no_media_token(self, value: Any) -> None:
        """Rejects text that spells one of the model's image tokens, or names an image inline."""
        if not self._media_tokens:
            return
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        if found := re.search("|".join(map(re.escape, self._media_tokens)), text):
            problem = f"the text has `{found[0]}` where there is no image, and the model reserves that token"
            hint = f"give the row its image, with `{MARKER}` for its place in a user turn, or reword the text"
            raise BadRow(problem, hint)
        if found := _INLINE_PATH.search(text):
            hint = f"write `{MARKER}` there, and put the file's name in an `images` column"
            raise BadRow(f"the text has `{found[0][:80]}`, which would be trained without its image", hint)

    def expand(self, texts: list[MarkedText], chat: Chat) -> list[MarkedText]:
        if not chat.has_images:
            return texts
        assert self._expander
        return self._expander.expand(texts, chat)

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
        self._expander = ImageExpander(self.processor)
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
        hint = f"{_MODEL_HINT}; {self._text_only_hint(columns)}" if columns else _MODEL_HINT
        return input_error(f"the row has an image, and `{model}` takes only text", hint)


def require_text_answers(chat: Chat) -> None:
    """Rejects an image in an answer, and a stray `PLACE`, which only broken Unicode in nested JSON gives."""
    for message in chat.messages:
        if message["role"] == "assistant" and "images" in message:
            raise BadRow("an answer has an image, and only text is trained", "move the image to a user turn")
        if message["content"].count(PLACE) != len(message.get("images", ())):
            raise BadRow("the text holds half of a Unicode character, such as a lone `\\ud800`")

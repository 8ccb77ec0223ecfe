"""Replaces the placeholders in a rendered conversation by the processor's tokens for its images."""

from __future__ import annotations

from trainready_runtime.core.errors import describe
from trainready_runtime.data.images import StoredImage
from trainready_runtime.data.messages import Chat, images_of, is_trained
from trainready_runtime.data.processor import Processor
from trainready_runtime.data.records import BadRow
from trainready_runtime.data.tokens import MarkedText, PlacedImage


class ImageExpander:
    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        self._checked_counts: set[int] = set()  # of images in an example, compared with the processor

    def expand(self, texts: list[MarkedText], chat: Chat) -> list[MarkedText]:
        """Expands the examples of a conversation. Each shows the images before its last answer."""
        expanded = [self._expanded(marked, images_of(chat.messages)) for marked in texts]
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

    def _expanded(self, marked: MarkedText, images: list[StoredImage]) -> MarkedText:
        processor = self._processor
        first, *rest = marked.text.split(processor.placeholder)
        if len(rest) > len(images):
            raise BadRow(
                f"the chat template writes `{processor.placeholder}` more often than there are images"
            )
        text, placed = first, []
        growth: list[tuple[int, int]] = []  # each placeholder's position, and how much longer it became
        position = len(first)
        for image, after in zip(images, rest, strict=False):
            expansion = self._expansion(image)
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

    def _expansion(self, image: StoredImage) -> str:
        try:
            expansion = self._processor.expansion(image)
        except ValueError as error:  # such as Qwen's limit on the aspect ratio
            problem = f"the model's processor rejects `{image.name}` ({image.width}x{image.height})"
            raise BadRow(f"{problem}: {describe(error)}", "crop or pad the image") from error
        self._processor.sizing.see(image.width, image.height)
        return expansion

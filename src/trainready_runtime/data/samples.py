"""Shows a tokenized example as the text that the model sees, for dry runs."""

from __future__ import annotations

from itertools import groupby

from trainready_runtime.core.protocol import Sample, SampleImage
from trainready_runtime.data.examples import Example
from trainready_runtime.data.tokens import Tokenizer


def as_sample(where: str, label: str, example: Example, tokenizer: Tokenizer) -> Sample:
    images = _images(example)
    sample = Sample(
        where=where,
        label=label,
        tokens=len(example),
        trained_tokens=int(example.trained.sum()),
        pieces=_pieces(example, images, tokenizer),
    )
    if images:
        sample["images"] = images
    return sample


def _images(example: Example) -> list[SampleImage]:
    return [
        SampleImage(
            name=image.name,
            width=image.width,
            height=image.height,
            start=start,
            tokens=end - start,
            marker=f"[{image.name}, {image.width}x{image.height}: {end - start:,} tokens]",
        )
        for image, (start, end) in zip(example.images, example.image_spans, strict=True)
    ]


def _pieces(example: Example, images: list[SampleImage], tokenizer: Tokenizer) -> list[tuple[str, bool]]:
    """Splits the text into runs of trained and untrained tokens. Each image is a piece: its marker."""
    image_at: list[int | None] = [None] * len(example)
    for number, (start, end) in enumerate(example.image_spans):
        image_at[start:end] = [number] * (end - start)
    pieces, end, previous_length = [], 0, 0
    for (trained, image), run in groupby(zip(example.trained.tolist(), image_at, strict=True)):
        end += len(list(run))
        # Decoded from the start, since a piece on its own would lose its leading space.
        text = tokenizer.decode(example.tokens[:end].tolist(), clean_up_tokenization_spaces=False)
        pieces.append((text[previous_length:] if image is None else images[image]["marker"], trained))
        previous_length = len(text)
    return pieces

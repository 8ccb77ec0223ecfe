"""A projector: the `mmproj` GGUF file that holds a model's vision tower, and how llama-server loads it."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from trainready.llamacpp.gguf_metadata import ARCHITECTURE, read_metadata

DEFAULT_BATCH = 2048  # llama-server's


class Projector(Struct, frozen=True):
    """The numbers are those of training, which our export stores in the file. Other files have none."""

    file: Path
    image_size: int | None = None  # the longer side that pictures were scaled down to
    image_min_tokens: int | None = None
    image_max_tokens: int | None = None
    image_batch_tokens: int | None = None  # a picture whose tokens attend both ways must fit in one batch

    @classmethod
    def read(cls, file: Path) -> Projector:
        metadata = read_metadata(file)
        numbers: dict[str, int] = {}
        for name in cls.__struct_fields__[1:]:
            if isinstance(value := metadata.get(f"trainready.{name}"), int):
                numbers[name] = value
        return cls(file, **numbers)

    def arguments(self, *, presized: bool = False) -> list[str]:
        """Returns llama-server's arguments. It takes the last of each, so put the user's own after them.

        `presized` says that pictures arrive at their final size, so that none may be scaled up.
        """
        arguments = ["--mmproj", str(self.file)]
        if self.image_min_tokens:
            arguments += ["--image-min-tokens", str(1 if presized else self.image_min_tokens)]
        if self.image_max_tokens:
            arguments += ["--image-max-tokens", str(self.image_max_tokens)]
        if tokens := self.image_batch_tokens:
            arguments += ["--ubatch-size", str(tokens), "--batch-size", str(max(tokens, DEFAULT_BATCH))]
        return arguments


def is_projector(file: Path) -> bool:
    """Tells a projector by its header, whatever its name."""
    with suppress(OSError):
        return read_metadata(file, until=ARCHITECTURE).get(ARCHITECTURE) == "clip"
    return False

"""Chooses a model's projector: the one in its folder, or the one that the user names."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from trainready.core.errors import BadInput
from trainready.llamacpp.gguf_metadata import ARCHITECTURE, read_metadata
from trainready.llamacpp.projector import Projector, is_projector
from trainready.serve.gguf_files import model_name_of, models_among, projectors_among


def projector_beside(model: Path) -> Projector | None:
    """Returns the model's projector from its folder, which may hold other models and their projectors."""
    try:
        names = [path.name for path in model.parent.iterdir()]
    except OSError:
        return None
    own_name = model_name_of(model.name)
    is_alone = {model_name_of(name) for name in models_among(names)} <= {own_name}
    for name in projectors_among(names, model.name):
        file, named_for = model.with_name(name), model_name_of(name)
        if named_for == own_name and file.is_file():
            return Projector.read(file)
        # Many publishers call every projector `mmproj-F16.gguf`, and users rename their models.
        if (is_alone or not named_for) and _fits(file, model):
            return Projector.read(file)
    return None


def chosen_projector(found: Projector | None, arguments: Sequence[str]) -> Projector | None:
    """Returns the projector to load, given the user's own arguments for llama-server."""
    flags = [word.replace("_", "-") for word in arguments]  # as llama-server reads them
    if {"--no-mmproj", "--no-mmproj-auto"} & set(flags):
        found = None
    for flag, value in zip(flags, arguments[1:], strict=False):
        if flag in ("-mm", "--mmproj"):
            if not is_projector(Path(value)):
                raise BadInput(f"`{value}` is not a projector's GGUF file", hint=f"correct `{flag}`")
            found = Projector.read(Path(value))
    if found and {"--image-min-tokens", "--image-max-tokens"} & set(flags):  # instead of training's sizes
        return Projector(found.file, image_batch_tokens=found.image_batch_tokens)
    return found


def _fits(projector: Path, model: Path) -> bool:
    """Checks that the projector's output is as wide as the model's embeddings."""
    if not is_projector(projector):
        return False
    metadata = read_metadata(model)
    width = metadata.get(f"{metadata.get(ARCHITECTURE)}.embedding_length")
    return read_metadata(projector).get("clip.vision.projection_dim") == width

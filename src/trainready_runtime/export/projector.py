"""Writes the projector file (`mmproj`): the vision tower and its projector, with their adapters merged in."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from gguf import GGUFReader, GGUFType, GGUFValueType, GGUFWriter
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata

from trainready_runtime.export import gguf_file
from trainready_runtime.export.gguf_mapping import Target
from trainready_runtime.export.merging import merge
from trainready_runtime.export.vision import Vision
from trainready_runtime.models.gguf_projector import name_within_tower
from trainready_runtime.models.weights import Weights

_IMAGE_SIZE = "trainready.image_size"
_DEFAULT_MICRO_BATCH = 512  # llama-server's `--ubatch-size`


def write(vision: Vision, path: Path, kind: str, name: str, progress: Callable[[int, int], None]) -> None:
    tensors: Weights = {}
    for weight_name, weight in merge(vision.trained).weights.items():
        if vision.is_vision_weight(weight_name):
            tensors |= target_of(vision, weight_name).tensors(weight)
    writer = _describe(vision)
    writer.add_name(name)
    gguf_file.write(writer, tensors, kind, path, progress)


def copy_with_image_size(vision: Vision, converted: Path, path: Path) -> None:
    """Copies a projector from llama.cpp's converter, and adds the image size of training."""
    size = {_IMAGE_SIZE: MetadataDetails(GGUFValueType.UINT32, vision.trained_size)}
    copy_with_new_metadata(GGUFReader(converted), GGUFWriter(path, "clip"), size, [])


def target_of(vision: Vision, full_name: str) -> Target:
    """Returns what a weight of the tower becomes in GGUF."""
    mapping, config, name = vision.mapping, vision.trained.config, name_within_tower(full_name)
    assert mapping
    entry, transforms = mapping.gguf_name(config, name), mapping.transforms(config, name)
    assert entry, "`why_needs_converter` comes first"
    return (
        Target([entry], transforms, None)
        if isinstance(entry, str)
        else Target(entry.names, transforms, entry)
    )


def _describe(vision: Vision) -> GGUFWriter:
    mapping, config, images = vision.mapping, vision.trained.config, vision.processor.image_processor
    assert mapping
    writer = GGUFWriter(None, "clip")
    writer.add_type(GGUFType.MMPROJ)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(mapping.kind)
    writer.add_vision_projection_dim(config.get_text_config().hidden_size)
    mean, std = (images.image_mean, images.image_std) if images.do_normalize else ([0] * 3, [1] * 3)
    writer.add_vision_image_mean([float(value) for value in mean])
    writer.add_vision_image_std([float(value) for value in std])
    mapping.write_settings(writer, config, images)

    # llama.cpp takes these only as flags. `chat` and `serve` read them here, and pass them on.
    if vision.trained_size:
        writer.add_uint32(_IMAGE_SIZE, vision.trained_size)
    if limits := mapping.token_limits(config, images):
        writer.add_uint32("trainready.image_min_tokens", limits[0])
        writer.add_uint32("trainready.image_max_tokens", limits[1])
    if (tokens := mapping.batch_tokens(config, images)) > _DEFAULT_MICRO_BATCH:
        writer.add_uint32("trainready.image_batch_tokens", tokens)
    return writer

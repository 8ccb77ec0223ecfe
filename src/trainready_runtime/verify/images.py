"""Checks the way from an image file to a model's input: Pillow's decoders, and an image processor."""

from __future__ import annotations

import importlib.util
import io

import torch

from trainready_runtime.verify.compare import relative_error, worst
from trainready_runtime.verify.grading import Deviation, Skip

TOLERANCE = 0.05  # JPEG and WebP are lossy at the edge between the colours
_ORIENTATION, _TURN_CLOCKWISE = 0x0112, 6  # EXIF's tag and value


def check_images() -> Deviation:
    if importlib.util.find_spec("PIL") is None:
        raise Skip("Pillow is not installed, and only images need it")
    from PIL import Image
    from transformers import SiglipImageProcessorPil

    from trainready_runtime.core.image_decoding import decode_image

    # The left half is red and the right half blue, so red is on top once the image is upright.
    sideways = Image.new("RGB", (256, 128), "blue")
    sideways.paste("red", (0, 0, 128, 128))
    exif = Image.Exif()
    exif[_ORIENTATION] = _TURN_CLOCKWISE
    expected = torch.zeros(3, 8, 8)
    expected[0, :4] = expected[2, 4:] = 1

    size = {"height": 8, "width": 8}
    processor = SiglipImageProcessorPil(size=size, resample=Image.Resampling.BOX, do_normalize=False)
    deviations = []
    for kind in "PNG", "JPEG", "WEBP":
        file = io.BytesIO()
        sideways.save(file, kind, exif=exif)
        pixels = processor(decode_image(file.getvalue()), return_tensors="pt")["pixel_values"][0]
        deviations.append(Deviation(relative_error(pixels, expected), TOLERANCE, f"a processed {kind} image"))
    return worst(deviations)

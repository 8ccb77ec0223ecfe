"""An image decodes to what a person sees, or fails with its cause."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from trainready_runtime.core.image_decoding import UnreadableImage, check_image, decode_image

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def encoded(image, format_="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format_, **options)
    return buffer.getvalue()


def upright():
    """Blue, with a red top left corner."""
    image = Image.new("RGB", (64, 32), BLUE)
    image.paste(RED, (0, 0, 16, 16))
    return image


@pytest.mark.parametrize("format_", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, Image.Transpose.FLIP_LEFT_RIGHT),
        (3, Image.Transpose.ROTATE_180),
        (4, Image.Transpose.FLIP_TOP_BOTTOM),
        (5, Image.Transpose.TRANSPOSE),
        (7, Image.Transpose.TRANSVERSE),
        (6, Image.Transpose.ROTATE_90),
        (8, Image.Transpose.ROTATE_270),
    ],
)
def test_a_photo_is_turned_upright(format_, orientation, stored):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encoded(upright().transpose(stored), format_, exif=exif)
    image = decode_image(data)
    assert image.size == check_image(data) == (64, 32)
    assert image.getpixel((4, 4)) == pytest.approx(RED, abs=8)
    assert image.getpixel((60, 28)) == pytest.approx(BLUE, abs=8)
    assert not image.getexif()  # or transformers would turn it again


def palette():
    image = Image.new("P", (8, 8), 0)
    image.putpalette([*RED, *BLUE])
    return image


@pytest.mark.parametrize(
    ("data", "seen"),
    [
        (encoded(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), WHITE),
        (encoded(Image.new("RGBA", (8, 8), (255, 0, 0, 128))), (255, 127, 127)),
        (encoded(Image.new("LA", (8, 8), (0, 0))), WHITE),
        (encoded(palette(), transparency=0), WHITE),
        (encoded(palette(), "GIF", transparency=0), WHITE),
        (encoded(palette(), "GIF", save_all=True, append_images=[Image.new("RGB", (8, 8), BLUE)]), RED),
        (encoded(Image.new("L", (8, 8), 100), "JPEG"), (100, 100, 100)),
        (encoded(Image.new("1", (8, 8), 1)), WHITE),
        (encoded(Image.fromarray(np.full((8, 8), 100 * 257, np.uint16))), (100, 100, 100)),
        (encoded(Image.new("F", (8, 8), 0.4), "TIFF"), (102, 102, 102)),
        (encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), RED),
        (encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", icc_profile=b"damaged"), RED),
        (encoded(Image.new("RGB", (8, 8), RED), exif=b"damaged"), RED),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_each_colour_mode_gives_the_colour_that_is_seen(data, seen):
    image = decode_image(data)
    assert (image.mode, check_image(data)) == ("RGB", (8, 8))
    assert image.getpixel((3, 3)) == pytest.approx(seen, abs=1)


def claiming(width, height):
    """Returns a small PNG file whose header claims this size, so that decoding it could only fail."""
    data = encoded(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


NOISE = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (claiming(9000, 9000), "has more than the limit of 80,000,000 pixels"),
        (claiming(11_000, 11_000), "has more than the limit of 80,000,000 pixels"),
        (claiming(10**5, 10**5), "has more than the limit of 80,000,000 pixels"),
        (encoded(NOISE, "JPEG")[:-300], "is damaged"),
        (encoded(NOISE)[:-300], "is damaged"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"\0\0\0\x18ftypheic" + bytes(16), "is in the HEIC format"),
        (b"<!DOCTYPE html>", "is HTML or SVG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not an image in a known format"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_unreadable_image_says_why(data, problem):
    for read in (check_image, decode_image):
        with pytest.raises(UnreadableImage, match=problem):
            read(data)

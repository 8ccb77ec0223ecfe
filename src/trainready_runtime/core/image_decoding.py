"""Decodes an image to what a person sees. Training and serving share this, so it needs only Pillow."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

MAX_PIXELS = 80_000_000
# Pillow knows more, but some are not pictures, and it would run Ghostscript for EPS.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
# By EXIF orientation. Pillow's `exif_transpose` also rewrites the metadata, and fails where that is odd.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


class UnreadableImage(Exception):
    """`problem` completes a sentence that starts with the image's name."""

    def __init__(self, problem: str, hint: str) -> None:
        super().__init__(problem)
        self.problem = problem
        self.hint = hint


def decode_image(source: bytes | Path) -> Image.Image:
    """Returns the image upright and in RGB, with transparency on white. Of several frames, the first."""
    with _opened(source) as image:
        return as_seen(image)


def check_image(source: bytes | Path) -> tuple[int, int]:
    """Makes sure that the whole image decodes, and returns its upright width and height."""
    # Pillow warns about odd metadata. `catch_warnings` is not safe in threads.
    warnings.filterwarnings("ignore", module=r"PIL\.(Image|\w+ImagePlugin)$")
    with _opened(source) as image:
        if image.format not in ("JPEG", "MPO"):
            return as_seen(image).size
        width, height = image.size
        is_turned = _orientation(image) in _QUARTER_TURNS
        image.draft(None, (1, 1))  # reads all of the file, but computes only a 64th of the pixels
        as_seen(image)
        return (height, width) if is_turned else (width, height)


def as_seen(image: Image.Image) -> Image.Image:
    """Applies an open image's orientation, transparency and colour mode."""
    image.load()  # which turns a TIFF upright by itself
    if (orientation := _orientation(image)) in _TURNS:
        image = image.transpose(_TURNS[orientation])
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = _to_eight_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        with suppress(ImageCms.PyCMSError, OSError):  # a viewer does without a damaged profile
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # so that nothing later applies the orientation or the profile again
    return image


def shrink(image: Image.Image, longest_side: int) -> Image.Image:
    """Scales an image down until its longer side fits. A smaller image is returned as it is."""
    scale = longest_side / max(image.size)
    if scale >= 1:
        return image
    width, height = (max(round(side * scale), 1) for side in image.size)
    return image.resize((width, height), Image.Resampling.LANCZOS)


def _orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation. Damaged metadata counts as none, as it does in a viewer."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow's parser raises many types
        return 1


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep greyscale to 8 bits. Pillow's own conversion clips, which turns most of it white."""
    is_16_bit = image.mode.startswith("I;16")
    image = image.convert("F")
    brightest = image.getextrema()[1]
    assert not isinstance(brightest, tuple)
    # 32-bit images state no range, so the usual one that holds their values is taken.
    white = 65535 if is_16_bit else next((top for top in (1, 255, 65535) if brightest <= top), brightest)
    return image.point(lambda value: value * (255 / white) + 0.5).convert("L")


@contextmanager
def _opened(source: bytes | Path) -> Iterator[Image.Image]:
    """Opens an image, and refuses a huge one by its header. Any error becomes `UnreadableImage`."""
    too_large = f"has more than the limit of {MAX_PIXELS:,} pixels"
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        start = file.read(16)
        try:
            with Image.open(file, formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise UnreadableImage(too_large, "scale it down")
                yield image
        except (UnreadableImage, MemoryError):
            raise
        except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
            raise UnreadableImage(too_large, "scale it down") from error
        except UnidentifiedImageError as error:
            raise UnreadableImage(_what_it_is(start), "save it as PNG, JPEG or WebP") from error
        except Exception as error:  # Pillow's decoders raise many types for damaged data
            raise UnreadableImage(f"is damaged: {error}", "replace it with a whole copy") from error


def _what_it_is(start: bytes) -> str:
    """Says what a file that Pillow does not know seems to be, from its first bytes."""
    if not start:
        return "is empty"
    if start.startswith(b"version https://"):
        return "is a Git LFS pointer, whose file `git lfs pull` downloads"
    if start[4:8] == b"ftyp" and start[8:12] in (b"heic", b"heix", b"mif1"):
        return "is in the HEIC format, which Pillow cannot read"
    if start.lstrip().startswith(b"<"):
        return "is HTML or SVG, not a bitmap"
    return "is not an image in a known format"

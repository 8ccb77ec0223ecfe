"""Pictures as users save them, each with the colour that a person sees in its upper half."""

import base64
import io

from PIL import ExifTags, Image, ImageOps


def halves(upper, lower, mode="RGB", size=(48, 64)):
    picture = Image.new(mode, size, lower)
    picture.paste(upper, (0, 0, size[0], size[1] // 2))
    return picture


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def upside_down_jpeg(picture):
    """As a phone that is held upside down stores it."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    return saved(ImageOps.flip(ImageOps.mirror(picture)), "JPEG", exif=exif)


def in_base64(content):
    return base64.b64encode(content).decode()


def data_url(content):
    return f"data:image/png;base64,{in_base64(content)}"


RED, BLUE = saved(halves("red", "blue")), saved(halves("blue", "red"))
AS_SAVED = {
    "plain.png": (RED, "Red."),
    "rotated.jpg": (upside_down_jpeg(halves("red", "blue")), "Red."),
    "transparent.png": (saved(halves((0, 0, 0, 0), "blue", "RGBA")), "White."),
    "web.webp": (saved(halves("blue", "red"), "WEBP"), "Blue."),
    "print.tiff": (saved(halves("red", "blue").convert("CMYK"), "TIFF"), "Red."),
    "wide.png": (saved(halves("red", "blue", size=(400, 20))), "Red."),  # not between black bars
    "grey.png": (saved(halves("black", "white", "L")), "Black."),
}

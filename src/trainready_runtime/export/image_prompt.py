"""The image and the prompt that an export's sight is checked on, in training's form and in llama.cpp's.

llama.cpp never shows a chat template an image part. It puts a marker into the message's text, and later
replaces the marker with the image and its delimiters. Whitespace that the template or the processor sets
around an image part would therefore be missing, so the exported template puts it back.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainready_runtime.core.errors import Failure
from trainready_runtime.export.vision import Vision

if TYPE_CHECKING:
    from PIL.Image import Image

QUESTION = "Describe the shapes and their colours."
_MARKER_START, _MARKER_END = "<__media_", "__>"  # llama-server puts random letters between them
MARKER = _MARKER_START + _MARKER_END
_USUAL_SIDE = 448


@dataclass(frozen=True)
class ImagePrompt:
    image: Image
    rendered: str  # with the template's placeholder for the image
    expanded: str  # as in training, with the image's tokens
    marked: str  # the same, with `MARKER` for what llama.cpp itself inserts
    unadjusted: str  # what the model's own template gives llama.cpp


def image_prompt(vision: Vision) -> ImagePrompt:
    trained, image = vision.trained, draw(_size_for(vision))
    parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    rendered = trained.render_chat([{"role": "user", "content": parts}])
    unadjusted = trained.render_chat([{"role": "user", "content": MARKER + QUESTION}])
    if not (rendered and vision.processor.placeholder in rendered and unadjusted and MARKER in unadjusted):
        raise Failure("its chat template cannot render an image", blame="input")
    expanded = vision.processor.expand(rendered, [image])
    head, _, tail = unadjusted.partition(MARKER)
    around = re.fullmatch(
        rf"({re.escape(head.rstrip())}\s*)\S.*?(\s*{re.escape(tail.lstrip())})", expanded, re.DOTALL
    )
    marked = around[1] + MARKER + around[2] if around else unadjusted
    return ImagePrompt(image, rendered, expanded, marked, unadjusted)


def _size_for(vision: Vision) -> tuple[int, int]:
    """Returns a size that is resized as little as possible, since each program has a filter of its own."""
    config, processor = vision.trained.config, vision.processor
    if vision.mapping:
        return vision.mapping.test_size(config, processor.image_processor)
    native = getattr(config.vision_config, "image_size", None)
    side = min(native if isinstance(native, int) else _USUAL_SIDE, processor.image_size)
    return side, side


def draw(size: tuple[int, int], *, other: bool = False) -> Image:
    """Draws three shapes, without symmetry. `other` gives an image that differs in every part.

    The edges are soft, so that the resizing filter matters little.
    """
    from PIL import Image, ImageDraw, ImageFilter  # here, since a model of text exports without Pillow

    width, height = size

    def at(*fractions: float) -> list[float]:
        return [fraction * size[axis % 2] for axis, fraction in enumerate(fractions)]

    image = Image.new("RGB", size, (30, 30, 60) if other else (235, 225, 200))
    pen = ImageDraw.Draw(image)
    pen.ellipse(at(0.05, 0.08, 0.45, 0.6), fill=(40, 200, 210) if other else (210, 40, 30))
    pen.rectangle(at(0.55, 0.15, 0.92, 0.45), fill=(240, 210, 40) if other else (30, 70, 200))
    pen.polygon(at(0.35, 0.93, 0.65, 0.52, 0.9, 0.88), fill=(220, 90, 200) if other else (30, 150, 60))
    image = image.filter(ImageFilter.GaussianBlur(max(width, height) / 100))
    return image.transpose(Image.Transpose.ROTATE_180) if other else image


def adjusted_template(template: str, prompt: ImagePrompt) -> str:
    """Returns a chat template that gives llama.cpp the whitespace that training had around an image."""
    (head, _, tail), (own_head, _, own_tail) = (
        text.partition(MARKER) for text in (prompt.marked, prompt.unadjusted)
    )
    changes = []
    if head.startswith(own_head):
        changes.append((_MARKER_START, head.removeprefix(own_head) + _MARKER_START))
    else:  # the template sets less space before an image than before text, as in `User:<image>`
        role = re.search(r"\w*\W*$", own_head)
        assert role
        changes.append((role[0] + _MARKER_START, head[role.start() :] + _MARKER_START))
    if tail.endswith(own_tail):
        changes.append((_MARKER_END, _MARKER_END + tail.removesuffix(own_tail)))
    filters = "".join(
        f" | replace({json.dumps(old)}, {json.dumps(new)})" for old, new in changes if old != new
    )
    if not filters:
        return template
    body = template.removesuffix("\n")  # Jinja drops a newline at the end of a template
    return (
        "{% set whole_prompt %}" + body + "{% endset %}"
        f"{{{{ (whole_prompt{filters}) if {json.dumps(_MARKER_START)} in whole_prompt else whole_prompt }}}}"
    )

"""Decides whether a GGUF export gets a projector: the second file, with which llama.cpp takes images."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from trainready.core.errors import BadInput, TrainreadyError
from trainready.export.request import ExportRequest
from trainready_runtime.core.protocol import MERGED_HINT

_WITHOUT_HINT = "`--no-projector` exports the language model alone, which takes no images"


class ProjectorPlan(Struct, frozen=True):
    wanted: bool = False
    required: bool = False  # if not, a projector that fails is left out with a warning
    why_converter: str | None = None
    warning: str | None = None


def plan_projector(request: ExportRequest, model: dict[str, Any]) -> ProjectorPlan:
    """A model that learnt from images needs its projector. Any other vision model keeps it if it can.

    `model` is the runtime's description of the source.
    """
    vision = model["vision"]
    if request.is_folder or request.with_projector is False:
        return ProjectorPlan()
    if not vision:
        if request.with_projector:
            raise BadInput("the model has no vision tower, so no projector", hint="leave `--projector` out")
        return ProjectorPlan()
    required = bool(request.with_projector or vision["learnt_from_images"])
    if not required and request.format == "gguf-adapter":  # the base model's own projector fits it
        return ProjectorPlan()
    if reason := vision["why_blind"]:
        if required:
            message = f"the projector for images cannot be written, since {reason}"
            raise BadInput(message, hint=f"{MERGED_HINT}; {_WITHOUT_HINT}")
        return ProjectorPlan(warning=text_only(reason))
    if vision["why_converter"] and not required and not model["why_converter"]:
        hint = "`trainready export --projector` downloads llama.cpp's converter for it"
        return ProjectorPlan(warning=f"{text_only(vision['why_converter'])}; {hint}")
    return ProjectorPlan(wanted=True, required=required, why_converter=vision["why_converter"])


def projector_type(kind: str) -> str:
    """Returns the projector's type for a model of this type. A tower is small, and is not quantised."""
    return kind if kind in ("f32", "bf16") else "f16"


def text_only(reason: str) -> str:
    return f"the GGUF file takes text only, and has no projector for images: {reason}"


def offer_text_only(error: TrainreadyError) -> None:
    """Adds the way out to the hint of an error that the projector caused."""
    error.hint = (error.advice, f"; {_WITHOUT_HINT}") if error.advice else _WITHOUT_HINT

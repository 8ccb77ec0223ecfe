"""Checks the options of an export before any work starts."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Literal

from msgspec import Struct

from trainready.core.errors import BadInput
from trainready.export.source import SourceModel, expanded
from trainready.train.paths import HUB_NAME

Format = Literal["gguf", "gguf-adapter", "merged", "adapter"]

BITS = {"f32": 32, "f16": 16, "bf16": 16, "q8_0": 8.5}  # the types that need no llama-quantize
_SPELLINGS = {"fp32": "f32", "float32": "f32", "fp16": "f16", "float16": "f16", "bfloat16": "bf16"}
_QUANTISED = re.compile(r"[it]?q\d_(\d|k(_[sml])?|x{0,2}[sm]|nl)|[a-z]{2}fp\d(_[a-z]+)?", re.ASCII)
# llama-quantize refuses these without an importance matrix, but only once it has the whole model.
_NEED_IMATRIX = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "iq3_xs", "q2_k_s")
_FLOATS = ("f32", "f16", "bf16")


class ExportRequest(Struct, frozen=True, kw_only=True):
    """The checked options of an export."""

    source: SourceModel
    format: Format
    type: str | None  # None: as the weights are stored
    output: Path
    overwrite: bool = False
    repository: str | None = None
    public: bool = False
    with_projector: bool | None = None  # None: for a vision model

    @property
    def is_folder(self) -> bool:
        return self.format in ("merged", "adapter")

    @property
    def modelfile(self) -> Path | None:
        return self.output.with_suffix(".Modelfile") if self.format == "gguf" else None

    @property
    def projector(self) -> Path:
        """Where a GGUF export's projector goes, if it has one."""
        return self.output.with_name(f"mmproj-{self.output.name}")


def make_request(
    source: SourceModel,
    format: Format = "gguf",
    kind: str | None = None,
    output: str | None = None,
    *,
    overwrite: bool = False,
    repository: str | None = None,
    public: bool = False,
    with_projector: bool | None = None,
) -> ExportRequest:
    """Checks the options, and fills in the default type and output path."""
    if "adapter" in format and not source.parts["adapter"]:
        message = f"{source.folder or source.parts['model']} is a whole model, and has no adapter"
        raise BadInput(message, hint="give `--format merged` or `--format gguf`")
    if repository is not None:
        repository = repository.strip().removeprefix("https://huggingface.co/").rstrip("/")
        if not HUB_NAME.fullmatch(repository) or len(repository) > 190:
            raise BadInput(f"{repository[:200]!r} is not a Hub name", hint="give `--push-to-hub OWNER/NAME`")
    elif public:
        raise BadInput("`--public` is for a push", hint="give `--push-to-hub OWNER/NAME`")
    if with_projector is not None and format in ("merged", "adapter"):
        flag = "--projector" if with_projector else "--no-projector"
        raise BadInput(f"`{flag}` is for GGUF; a folder always keeps the model's sight", hint="leave it out")
    kind = _type(format, kind)
    name = re.sub(r"[^\w.-]+", "-", source.name).strip(".-") or "model"
    if format in ("merged", "adapter"):
        path = expanded(output or f"{name}-{format}")
    else:
        path = expanded(output or ".")
        if path.suffix.lower() != ".gguf" or path.is_dir():
            path /= f"{name}-{kind}.gguf" if format == "gguf" else f"{name}-adapter-{kind}.gguf"
    if re.search(r'["\n\r]', path.name):
        raise BadInput(f"{path.name!r} has a quote or a line break", hint="give `--output` a plainer name")
    return ExportRequest(
        source=source,
        format=format,
        type=kind,
        output=path,
        overwrite=overwrite,
        repository=repository,
        public=public,
        with_projector=with_projector,
    )


def needs_imatrix(kind: str) -> BadInput:
    """Returns the error for a type that needs an importance matrix."""
    hint = "give `--type q2_k` or `q3_k_m`; or export f16, and use llama.cpp's `llama-imatrix`"
    return BadInput(f"llama.cpp makes {kind} only with an importance matrix", hint=hint)


def _type(format: Format, given: str | None) -> str | None:
    """Returns the canonical name of a `--type`, or the format's default."""
    if given is None:
        return {"gguf": "q8_0", "gguf-adapter": "f16"}.get(format)
    kind = given.strip().lower().replace("-", "_")
    kind = _SPELLINGS.get(kind, kind)
    if format == "adapter":
        raise BadInput("an adapter is written as it was trained", hint="leave `--type` out")
    if format == "gguf" and kind in _NEED_IMATRIX:
        raise needs_imatrix(kind)
    if kind in _FLOATS or (format == "gguf" and _QUANTISED.fullmatch(kind)):
        return kind
    others = "; `--format gguf` has the smaller ones"
    if format == "gguf":
        others = ", q8_0, q6_k, q5_k_m, q4_k_m, or another that `llama-quantize --help` lists"
    raise BadInput(f"`--format {format}` has no type {given[:50]!r}", hint=f"give f32, f16, bf16{others}")

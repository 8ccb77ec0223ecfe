"""Writes the model card. It contains no local paths."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from msgspec import Struct

from trainready.export.parity import ParityCheck
from trainready.export.request import ExportRequest
from trainready.train.folder import RunRecord

_DESCRIPTIONS = {
    "adapter": "a PEFT adapter",
    "merged": "whole weights, as safetensors",
    "gguf": "a GGUF file",
    "gguf-adapter": "a LoRA adapter as GGUF",
}
_LIBRARY = {"adapter": "peft", "merged": "transformers"}


class Sight(Struct, frozen=True):
    """What the card says of an export that takes images."""

    check: ParityCheck | None  # on the test image
    image_size: int | None  # of training
    server_options: Sequence[str] = ()  # what llama-server needs to size images as training did


def model_card(
    request: ExportRequest,
    check: ParityCheck,
    repository: str | None,
    model_class: str,
    sight: Sight | None = None,
) -> str:
    """Returns the card as Markdown. `model_class` is the transformers class that loads the model."""
    source, run = request.source, request.source.run
    base = _on_hub(source.base)
    stages = _stage_settings(run)
    datasets = [name for stage in stages for name in _sources(stage) if _on_hub(name)]
    methods = [stage.get("method", "an adapter from elsewhere") for stage in stages]
    metadata = {
        "library_name": _LIBRARY.get(request.format, "gguf"),
        "pipeline_tag": "image-text-to-text" if sight else "text-generation",
        "base_model": base,
        "datasets": list(dict.fromkeys(datasets)),
        "tags": ["trainready", *dict.fromkeys(stage["method"] for stage in stages if stage)],
    }
    name = repository or source.name
    front_matter = [f"{key}: {json.dumps(value)}" for key, value in metadata.items() if value]
    lines = ["---", *front_matter, "---", ""]
    origin = f", fine-tuned from `{base}`, whose licence applies" if base else ""
    lines += [f"# {name.rpartition('/')[2]}", "", f"This is {_DESCRIPTIONS[request.format]}{origin}.", ""]
    if run:
        facts = {
            "earlier stages": ", then ".join(methods[:-1]),
            "method": run.settings.method,
            "steps": None if source.is_checkpoint else run.step,
            "learning rate": run.plan.get("learning_rate"),
            "examples": run.plan.get("data", {}).get("examples"),
            "trained on": run.plan.get("device_name"),
        }
        rows = [f"| {label} | {value} |" for label, value in facts.items() if value]
        lines += ["| training | |", "|---|---|", *rows, ""]
    same = f"{check.same_tokens} of {check.positions}"
    lines += [
        f"When trainready exported it, it chose the trained model's token at {same} test positions.",
        "",
    ]
    if sight and sight.check:
        same = f"{sight.check.same_tokens} of {sight.check.positions}"
        lines += [f"Asked about a test image, it did so at {same} positions.", ""]
    if sight and sight.image_size:
        lines += [f"In training, images were scaled down to a longer side of {sight.image_size} pixels.", ""]
    return "\n".join([*lines, *_usage(request, repository or request.output.name, model_class, sight), ""])


def _stage_settings(run: RunRecord | None) -> list[dict[str, Any]]:
    """Returns the settings of each stage, ending with the run's own. Unknown ones are empty."""
    if not run:
        return []
    return [*(stage["settings"] or {} for stage in run.plan.get("stages", ())), asdict(run.settings)]


def _sources(settings: dict[str, Any]) -> list[str]:
    data = settings.get("data", ())
    return [data] if isinstance(data, str) else list(data)


def _on_hub(name: str | None) -> str | None:
    return name if name and not Path(name).is_absolute() else None


def _usage(request: ExportRequest, location: str, model_class: str, sight: Sight | None) -> list[str]:
    """Returns a code block that shows how to load the export."""
    if not request.is_folder:
        file = json.dumps(request.output.name, ensure_ascii=False)
        model = file if request.format == "gguf" else f"BASE.gguf --lora {file}"
        if sight:
            projector = json.dumps(request.projector.name, ensure_ascii=False)
            model = " ".join([model, "--mmproj", projector, *sight.server_options])
        return ["```sh", f"llama-server --model {model}", "```"]
    code = _python_usage(request, location, model_class)
    if sight:
        code += [
            "from transformers import AutoProcessor",
            f"processor = AutoProcessor.from_pretrained({location!r})",
        ]
    return ["```python", *code, "```"]


def _python_usage(request: ExportRequest, location: str, model_class: str) -> list[str]:
    if request.format == "merged":
        return [
            f"from transformers import {model_class}",
            f"model = {model_class}.from_pretrained({location!r})",
        ]
    if model_class == "AutoModelForCausalLM":
        loader = "AutoPeftModelForCausalLM"
        return [f"from peft import {loader}", f"model = {loader}.from_pretrained({location!r})"]
    # PEFT's auto class would load a multimodal model's text part alone, whose weights have other names.
    return [
        "from peft import PeftConfig, PeftModel",
        f"from transformers import {model_class}",
        f"config = PeftConfig.from_pretrained({location!r})",
        f"base = {model_class}.from_pretrained(config.base_model_name_or_path, revision=config.revision)",
        f"model = PeftModel.from_pretrained(base, {location!r})",
    ]

"""The export job. The manager requests one step at a time, because it runs llama.cpp between them."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from trainready_runtime.core import imports
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.protocol import ExportStep, ExportStepName, ExportSteps
from trainready_runtime.jobs.channel import Channel


def export(lines: Iterable[bytes], channel: Channel) -> None:
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # bitsandbytes would compile its CPU operations, which is slow
    imports.import_torch()
    with suppress(Failure):  # only a 4-bit checkpoint needs it
        imports.import_optional("bitsandbytes")
    imports.import_torchvision_if_working()
    imports.import_model_libraries()

    from trainready_runtime.export.steps import Exporter

    steps = steps_by_name(Exporter(channel))
    for line in lines:
        request: ExportStep = json.loads(line)
        value = steps[request["step"]](**request["arguments"])
        channel.send({"event": "answer", "value": value})


def steps_by_name(exporter: ExportSteps) -> dict[ExportStepName, Callable[..., object]]:
    return {
        "open": exporter.open,
        "write_adapter": exporter.write_adapter,
        "write_merged": exporter.write_merged,
        "write_gguf": exporter.write_gguf,
        "write_gguf_adapter": exporter.write_gguf_adapter,
        "write_projector": exporter.write_projector,
        "add_image_size": exporter.add_image_size,
        "modelfile": exporter.modelfile,
        "questions": exporter.questions,
        "compare": exporter.compare,
        "image_question": exporter.image_question,
        "compare_image": exporter.compare_image,
        "compare_folder": exporter.compare_folder,
        "compare_gguf": exporter.compare_gguf,
        "compare_projector": exporter.compare_projector,
        "repository": exporter.repository,
        "push": exporter.push,
    }

"""Runs the tensors of GGUF files in transformers' model, to check them where there is no llama.cpp."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import torch

from trainready_runtime.export import gguf_file, gguf_mapping, projector, streaming
from trainready_runtime.export.vision import Vision


def read_back(vision: Vision, model_file: Path, projector_file: Path | None) -> Any:
    """Returns a model that reads its layers from the files as it runs."""
    trained, tensors = vision.trained, gguf_file.read(model_file)
    tower_tensors = gguf_file.read(projector_file) if projector_file else {}
    model, _ = trained.load_lazily()
    if gguf_mapping.HEAD in tensors:  # the adapter may have untied it
        model.get_output_embeddings().weight = torch.nn.Parameter(torch.empty(0))
    config = trained.config.get_text_config()
    sources: streaming.Sources = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor in sources:  # a tied head is listed twice
            continue
        if trained.is_text_weight(name):
            sources[tensor] = partial(gguf_mapping.target_of(config, name).restore, tensors)
        elif projector_file and vision.is_vision_weight(name):
            sources[tensor] = partial(projector.target_of(vision, name).restore, tower_tensors)
        else:
            continue
        if not isinstance(tensor, torch.nn.Parameter):  # buffers are not streamed
            tensor.data = sources[tensor]()
    return streaming.stream(model, sources)

"""The vision side of the model to export: its processor, its tower, and whether training used them."""

from __future__ import annotations

import shutil
from functools import cached_property
from pathlib import Path
from typing import Any

from peft import load_peft_weights

from trainready_runtime.core.errors import Failure
from trainready_runtime.data.image_sizes import FixedSize
from trainready_runtime.data.processor import Processor, has_processor, saved_image_size
from trainready_runtime.export.source_model import SourceModel
from trainready_runtime.models.families import family_of
from trainready_runtime.models.gguf_projector import ProjectorMapping, name_within_tower
from trainready_runtime.models.loading import PROCESSOR_FILES, model_load_errors


class _AsStored(FixedSize):
    """Takes the place of training's sizing, which would give an untrained model a default size."""

    def __init__(self, size: int, mapping: ProjectorMapping | None) -> None:
        super().__init__(size)
        self._settings = dict(mapping.test_settings) if mapping else {}

    def settings(self) -> dict[str, Any]:
        return self._settings


class Vision:
    def __init__(self, trained: SourceModel) -> None:
        self.trained = trained

    @property
    def exists(self) -> bool:
        """Whether the model's files hold a vision tower."""
        has_settings = getattr(self.trained.config, "vision_config", None) is not None
        return has_settings and not self.trained.lacks_towers

    @cached_property
    def processor_folder(self) -> Path | None:
        """The run's own processor comes first, since it has the image size of training."""
        trained = self.trained
        folders = [trained.adapter, trained.tokenizer_files.folder, trained.files.folder]
        if found := next((folder for folder in folders if folder and has_processor(folder)), None):
            return found
        try:
            origin = trained.origin().folder
        except Failure:  # a full fine-tune can be exported without its base model
            return None
        return origin if has_processor(origin) else None

    @cached_property
    def trained_size(self) -> int | None:
        """The `--image-size` of the run, if it trained on images."""
        return saved_image_size(self.processor_folder) if self.processor_folder else None

    @cached_property
    def adapts_tower(self) -> bool:
        """Whether the adapter changes a tower. A LoRA pair that saw only text is still zero."""
        adapter = self.trained.adapter
        if not adapter:
            return False
        with model_load_errors(str(adapter)):
            stored = load_peft_weights(str(adapter), device="cpu")
        return any(
            "lora_B" in key and tensor.any()
            for key, tensor in stored.items()
            if not self.trained.is_text_weight(key.removeprefix("base_model.model."))
        )

    @property
    def learnt_from_images(self) -> bool:
        """Whether the model is known to have been trained on images. Other trainers leave no record."""
        return self.exists and (self.trained_size is not None or self.adapts_tower)

    @cached_property
    def processor(self) -> Processor:
        assert self.processor_folder, "`ImageCheck.why_blind` comes first"
        return self.processor_in(self.processor_folder, self.trained.tokenizer)

    def processor_in(self, folder: Path, tokenizer: Any) -> Processor:
        """Loads a processor with its stored settings, as transformers would."""
        processor = Processor(folder, tokenizer, trust_remote_code=self.trained.trust_remote_code)
        processor.sizing = _AsStored(processor.image_size, self.mapping)
        return processor

    @cached_property
    def mapping(self) -> ProjectorMapping | None:
        family = family_of(self.trained.config.model_type)
        return family.projector if family else None

    def is_vision_weight(self, name: str) -> bool:
        unused = self.mapping.unused if self.mapping else ()
        return not self.trained.is_text_weight(name) and not name_within_tower(name).startswith(unused)

    def why_needs_converter(self) -> str | None:
        """Says why the tower needs llama.cpp's own converter, if it does."""
        config = self.trained.config
        if not self.mapping:
            return f"trainready does not write the vision tower of `{config.model_type}` itself"
        for name in filter(self.is_vision_weight, self.trained.meta_model.state_dict()):
            if not self.mapping.gguf_name(config, name_within_tower(name)):
                return f"trainready has no GGUF name for its weight `{name}`"
        return None

    def copy_processor(self, folder: Path) -> None:
        """Copies the processor's settings from one folder only, so that none of them contradict."""
        source = self.processor_folder or self.trained.files.folder  # such as a processor of audio alone
        for path in source.glob(PROCESSOR_FILES):
            shutil.copyfile(path, folder / path.name)
            if b'"auto_map"' in path.read_bytes():  # the processor has code of its own
                for module in source.glob("*.py"):
                    shutil.copyfile(module, folder / module.name)

"""Loads the image side of a model's processor, and copies its files with changed settings."""

from __future__ import annotations

import json
import re
import shutil
from copy import deepcopy
from pathlib import Path
from typing import Any

from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.data.tokens import Tokenizer

_PROCESSOR = "processor_config.json"
_IMAGE_PROCESSOR = "preprocessor_config.json"  # the older layout; the newer one nests it in `_PROCESSOR`
_VIDEO_PROCESSOR = "video_preprocessor_config.json"
_SIZE_KEY = "trainready_image_size"  # in the image processor's config, which keeps keys that it does not know
_MEDIA_TOKEN_KEY = re.compile(r"(image|video|audio|boi)_token_(id|index)")


def has_processor(folder: Path) -> bool:
    """Returns whether the folder has the config of an image processor."""
    config = _image_config(folder)
    return bool(config.keys() & {"image_processor_type", "image_mean", "size"})


def saved_image_size(folder: Path) -> int | None:
    """Returns the size that the model in this folder was trained at, if it was trained on images."""
    size = _image_config(folder).get(_SIZE_KEY)
    return size if isinstance(size, int) else None


def has_vision_tower(folder: Path) -> bool:
    return bool(_read(folder / "config.json").get("vision_config"))


def media_tokens(folder: Path, tokenizer: Tokenizer) -> list[str]:
    """Returns the tokens that stand for an image, a video or audio in this model's input."""
    config, added = _read(folder / "config.json"), tokenizer.added_tokens_decoder
    ids = [value for key, value in config.items() if _MEDIA_TOKEN_KEY.fullmatch(key)]
    return [added[id_].content for id_ in ids if isinstance(id_, int) and id_ in added]


def load_processor(folder: Path, tokenizer: Tokenizer, *, trust_remote_code: bool) -> Any:
    """Returns transformers' processor without its video and audio parts, which need other libraries."""
    from transformers import AutoImageProcessor, AutoProcessor

    try:
        processor_class = _processor_class(folder)
        if processor_class is None:
            return AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)

        def check_part(processor: Any, name: str, part: Any) -> Any:
            return part and processor_class.check_argument_for_proper_class(processor, name, part)

        images_only: Any = type(
            processor_class.__name__, (processor_class,), {"check_argument_for_proper_class": check_part}
        )
        config, _ = processor_class.get_processor_dict(folder)
        config |= dict.fromkeys(processor_class.get_attributes())
        config["image_processor"] = AutoImageProcessor.from_pretrained(
            folder, trust_remote_code=trust_remote_code
        )
        config["tokenizer"] = deepcopy(tokenizer)  # some processors add tokens to theirs
        return images_only.from_dict(config)
    except Exception as error:
        raise _load_error(error) from error


def save_processor(source: Path, folder: Path, size: int, settings: dict[str, Any]) -> list[str]:
    """Copies the processor's files, with `settings` in the image processor's config. Returns their names.

    The files are copied, since transformers cannot save the parts that were not loaded.
    """
    folder.mkdir(parents=True, exist_ok=True)
    configs = {name: _read(source / name) for name in (_PROCESSOR, _IMAGE_PROCESSOR, _VIDEO_PROCESSOR)}
    configs = {name: config for name, config in configs.items() if config}
    processor = configs.get(_PROCESSOR, {})
    processor.pop("chat_template", None)  # it would override the one that was trained
    for image_config in filter(None, [processor.get("image_processor"), configs.get(_IMAGE_PROCESSOR)]):
        image_config.update(settings | {_SIZE_KEY: size})
        if "size" in settings:  # Qwen2-VL's older names for it would override it
            image_config.pop("min_pixels", None)
            image_config.pop("max_pixels", None)
    for name, config in configs.items():
        (folder / name).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    modules = _own_modules(source, list(configs.values()))
    for name in modules:
        shutil.copyfile(source / name, folder / name)
    return [*configs, *modules]


def _own_modules(source: Path, configs: list[dict[str, Any]]) -> list[str]:
    """Returns the Python files of a processor that comes with the model."""
    classes = [name for config in configs for name in config.get("auto_map", {}).values()]
    modules = {f"{str(name).partition('.')[0]}.py" for name in classes}
    return sorted(path.name for path in source.glob("*.py") if path.name in modules)


def _processor_class(folder: Path) -> Any:
    """Returns the class in transformers that the folder names, or None."""
    from transformers.models.auto import processing_auto

    files = (_PROCESSOR, _IMAGE_PROCESSOR, "tokenizer_config.json")
    names = [_read(folder / file).get("processor_class") for file in files]
    model_type = _read(folder / "config.json").get("model_type", "")
    names.append(processing_auto.PROCESSOR_MAPPING_NAMES.get(model_type))  # type: ignore[attr-defined]
    name = next(filter(None, names), None)
    return processing_auto.processor_class_from_name(name) if name else None


def _load_error(error: Exception) -> Failure:
    cause = f"the model's image processor cannot be loaded: {describe(error)}"
    for package in ("torchvision", "num2words", "timm"):
        if package in str(error).lower():
            cause = f"the model's image processor needs {package}, which is not installed"
            return Failure(cause, blame="machine", hint=f"install it with `trainready add {package}`")
    if "trust_remote_code" in str(error):
        return Failure(cause, blame="input", hint="if you trust its code, pass `--trust-remote-code`")
    return Failure(cause, blame="input", hint=f"check the model's `{_PROCESSOR}` and `{_IMAGE_PROCESSOR}`")


def _image_config(folder: Path) -> dict[str, Any]:
    return _read(folder / _PROCESSOR).get("image_processor") or _read(folder / _IMAGE_PROCESSOR)


def _read(path: Path) -> dict[str, Any]:
    """Returns a JSON file's object, or an empty one if the file is missing."""
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        cause = f"{path} cannot be read: {describe(error)}"
        raise Failure(cause, blame="input", hint="restore the file from the original model") from error

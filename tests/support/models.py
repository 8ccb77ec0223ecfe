"""Real models from the Hugging Face Hub."""

from pathlib import Path

import pytest
from huggingface_hub import errors, hf_hub_download, snapshot_download

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "model.safetensors",
]
PROCESSOR_FILES = {SMOL_VLM: ["chat_template.json", "preprocessor_config.json", "processor_config.json"]}
UNAVAILABLE = (errors.HfHubHTTPError, errors.LocalEntryNotFoundError)


def real_model(name):
    """Returns a value for `--model`: the name, or a folder if the Hub's mirror cannot list the files."""
    try:
        paths = [hf_hub_download(name, file) for file in [*FILES, *PROCESSOR_FILES.get(name, ())]]
    except UNAVAILABLE as error:
        pytest.skip(f"the Hub does not serve {name}: {error}")
    try:
        snapshot_download(name, allow_patterns=["config.json"])
    except UNAVAILABLE:
        return str(Path(paths[0]).parent)
    return name

"""A real small model that calls tools, as a GGUF file. `python -m tests.studio.granite FOLDER` writes it."""

import json
import shutil
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from tests.runtime.jobs import Listener
from trainready_runtime.export.steps import Exporter

NAME = "ibm-granite/granite-4.0-350m"
UNCHANGED_FILES = ["generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]


def save_as_dense_granite(folder):
    """Saves the model under Granite 3's names, for which trainready needs no converter from llama.cpp.

    Its `model_type` is `granitemoehybrid`, but it has neither experts nor Mamba layers.
    """
    folder.mkdir()
    for file in UNCHANGED_FILES:
        shutil.copy(hf_hub_download(NAME, file), folder)
    config = json.loads(Path(hf_hub_download(NAME, "config.json")).read_text())
    assert (config["num_local_experts"], set(config.pop("layer_types"))) == (0, {"attention"})
    config |= {"model_type": "granite", "architectures": ["GraniteForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))

    weights = {}
    for name, weight in load_file(hf_hub_download(NAME, "model.safetensors")).items():
        if "shared_mlp.input_linear" in name:
            for half, part in zip(("gate_proj", "up_proj"), weight.chunk(2), strict=True):
                weights[name.replace("shared_mlp.input_linear", f"mlp.{half}")] = part
        else:
            weights[name.replace("shared_mlp.output_linear", "mlp.down_proj")] = weight
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def write_granite(folder):
    save_as_dense_granite(dense := folder / "granite")
    unused = dict.fromkeys(("revision", "adapter", "origin", "tokenizer", "template"))
    exporter = Exporter(Listener(lambda _: None))
    exporter.open({"model": str(dense), "chat": False, "trust_remote_code": False, **unused})
    exporter.write_gguf(str(file := folder / "granite-4.0-350m.gguf"), "q8_0", file.stem)
    shutil.rmtree(dense)
    return file


if __name__ == "__main__":
    print(write_granite(Path(sys.argv[1])))

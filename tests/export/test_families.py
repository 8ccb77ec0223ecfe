"""Every family exports, as the product's own parity check judges it. A new family joins by itself."""

import pytest
import torch

from tests.export.parts import save_model
from tests.runtime.tiny import MODELS, config_of
from trainready_runtime.core.settings import Settings
from trainready_runtime.models.families import family_of
from trainready_runtime.models.loading import auto_class
from trainready_runtime.models.lora import add_adapters, trained_parameters

pytestmark = pytest.mark.slow


def save_tuned(folder, name):
    """Saves the tiny model, and beside it an adapter on its default targets."""
    text = config_of(name).get_text_config()
    # Some of llama.cpp's architectures assume that the heads together are as wide as the hidden states.
    changes = {"num_hidden_layers": text.num_hidden_layers, "hidden_size": 128, "head_dim": 32}
    if "short_factor" in text.rope_parameters:  # LongRoPE has a factor for each pair of a head's dimensions
        changes |= {"hidden_size": text.hidden_size, "head_dim": text.head_dim}
    if getattr(text, "sliding_window", None):
        changes["sliding_window"] = 64  # where llama.cpp ignores the window, the prompts must fit in it
    base = save_model(folder / "base", name, **changes)
    model = add_adapters(auto_class(config_of(name)).from_pretrained(base), Settings(rank=4, alpha=6))
    for parameter in trained_parameters(model).values():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder / "tuned")
    return folder / "tuned"


@pytest.mark.parametrize("name", MODELS)
def test_the_merged_model_answers_as_the_adapter_does(name, exported, tmp_path):
    assert exported(save_tuned(tmp_path, name), "merged").check.deviation < 0.01


@pytest.mark.parametrize("name", [name for name, (kind, _) in MODELS.items() if family_of(kind).gguf])
def test_llama_cpp_computes_the_gguf_as_transformers_does(name, exported, tmp_path):
    check = exported(save_tuned(tmp_path, name), "gguf", "f32").check
    assert check.loaded_by == "llama.cpp" and check.deviation < 0.01

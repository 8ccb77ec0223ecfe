"""Every family exports, and computes what transformers and PEFT do. A new family joins by itself."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from tests.export.parts import save_tuned
from tests.runtime.tiny import MODELS, config_of
from trainready.export import parity
from trainready.llamacpp import provide
from trainready.studio import catalog
from trainready_runtime.export import merging
from trainready_runtime.models.families import family_of
from trainready_runtime.models.loading import auto_class

pytestmark = pytest.mark.slow

TOKENS = torch.arange(5, 25)[None]


@pytest.fixture(scope="module", params=MODELS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def tuned(name, tmp_path_factory):
    return save_tuned(tmp_path_factory.mktemp("family"), name)


@pytest.fixture
def native_gguf(name):
    if not family_of(MODELS[name][0]).gguf:
        pytest.skip("llama.cpp's converter writes this family")


@pytest.fixture(autouse=True)
def never_in_memory(monkeypatch):
    monkeypatch.delattr(merging, "_merge_in_memory")


@torch.no_grad()
def test_the_merged_model_loads_in_transformers_and_answers_as_peft_does(name, tuned, exported):
    base, result = tuned.with_name("base"), exported(tuned, "merged")
    load = auto_class(config_of(name)).from_pretrained
    expected = PeftModel.from_pretrained(load(base), tuned)(input_ids=TOKENS).logits
    torch.testing.assert_close(load(result.output)(input_ids=TOKENS).logits, expected, atol=2e-3, rtol=0)
    assert result.check.deviation < 0.001
    # Towers stay, and experts stay stacked or apart, as other programs expect of this architecture.
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (base, result.output))
    assert {key: each.shape for key, each in after.items()} == {
        key: each.shape for key, each in before.items()
    }


def test_studio_lists_the_base_model(tuned):
    assert catalog._is_causal(tuned.with_name("base"))


def test_llama_cpp_computes_the_gguf_as_transformers_does(native_gguf, tuned, exported, monkeypatch):
    # Without the rounding of an f16 cache, the tolerance can be tight enough to show any wrong tensor.
    running, precise = parity.running, ["-ctk", "f32", "-ctv", "f32", "--flash-attn", "off"]
    monkeypatch.setattr(parity, "running", lambda llama, argv: running(llama, [*argv, *precise]))
    check = exported(tuned, "gguf", "f32").check
    assert check.loaded_by == "llama.cpp"
    assert check.deviation < 0.002


def test_the_gguf_is_read_back_without_llama_cpp(native_gguf, tuned, exported, monkeypatch):
    monkeypatch.setattr(provide, "local_llama", lambda *_: None)
    check = exported(tuned, "gguf", "f32").check
    assert check.loaded_by == "gguf"
    assert check.deviation < 0.001

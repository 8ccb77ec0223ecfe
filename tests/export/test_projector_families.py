"""Each family's projector, with an adapter on its tower, sees in a real llama.cpp as in transformers."""

import pytest

from tests.export.seeing import TILE, save_run, save_seeing
from trainready.export import parity
from trainready.llamacpp import provide

pytestmark = pytest.mark.slow

SIZES = {
    "idefics3": TILE,
    "qwen3_vl": 192,
    "qwen3_5": 256,
    "gemma3": 48,
    "gemma4": 96,
    "gemma4 with experts": 96,
}


@pytest.fixture
def run(name, tmp_path):
    return save_run(tmp_path / "run", save_seeing(tmp_path / "base", name), image_size=SIZES[name])


@pytest.mark.parametrize("name", SIZES)
def test_llama_cpp_sees_as_transformers_does(run, exported, monkeypatch):
    # Without the rounding of an f16 cache, the tolerance can be tight enough to show any wrong tensor.
    running, precise = parity.running, ["-ctk", "f32", "-ctv", "f32", "--flash-attn", "off"]
    monkeypatch.setattr(parity, "running", lambda llama, argv: running(llama, [*argv, *precise]))
    monkeypatch.setitem(parity.TOLERANCE, "f32", 0.002)
    result = exported(run, "gguf", "f32")
    assert (result.image_check.loaded_by, result.image_check.positions) == ("llama.cpp", 16)
    assert result.image_check.deviation < 0.002
    assert not [warning for warning in result.warnings if "a message with an image" in warning]


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4"])  # these reshape some of their weights
def test_the_projector_is_read_back_without_llama_cpp(run, exported, monkeypatch):
    monkeypatch.setattr(provide, "local_llama", lambda *_: None)
    check = exported(run, "gguf", "f32").image_check
    assert check.loaded_by == "gguf"
    assert check.deviation < 0.001

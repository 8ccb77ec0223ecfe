"""Other architectures. The release's converter cannot be had in tests, so a script of ours stands in."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from tests.export.parts import listing, logits, save_adapter, save_model
from tests.export.seeing import TILE, save_run, save_seeing
from tests.support.indexes import Package, wheelhouse
from trainready.core.errors import BadInput, TrainreadyError
from trainready.export import tools
from trainready.llamacpp.projector import Projector
from trainready_runtime.data.processor import saved_image_size
from trainready_runtime.export import gguf_mapping
from trainready_runtime.export.vision import Vision


@pytest.fixture
def tree(tmp_path_factory, monkeypatch):
    tree = tmp_path_factory.mktemp("release")
    shutil.copyfile(Path(__file__).with_name("stand_in_converter.py"), tree / "convert_hf_to_gguf.py")
    (tree / "conversion.py").write_text("KNOWN = ['LlamaForCausalLM']\nTOWERS = []")
    packages = [
        Package("sentencepiece", "1.0", ["torch==1.0"], {"sentencepiece.py": ""}),
        Package("protobuf", "1.0"),
        Package("torch", "1.0"),
    ]
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheelhouse(tree / "wheels", packages)))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setattr(tools, "pinned_source", lambda *_: tree)
    return tree


@pytest.mark.slow
def test_it_gets_the_merged_model_and_its_file_is_checked(exported, tree, home, tmp_path, monkeypatch):
    base = save_model(tmp_path / "base")
    tuned = save_adapter(tmp_path / "tuned", base)
    exported(tuned, output=str(tree / "prepared.gguf"))
    monkeypatch.setattr(gguf_mapping, "why_needs_converter", lambda *_: "the test says so")

    result = exported(tuned)
    assert result.check.loaded_by == "llama.cpp"
    torch.testing.assert_close(logits(tree / "given"), logits(base, tuned), atol=1e-4, rtol=0)
    side = Path((tree / "sentencepiece.txt").read_text()).parent
    assert side.is_relative_to(home.llama)
    assert [path.name for path in sorted(side.glob("*.dist-info"))] == [
        "protobuf-1.0.dist-info",
        "sentencepiece-1.0.dist-info",
    ]

    with pytest.raises(TrainreadyError, match="does not answer like"):
        exported(base)
    (tree / "prepared.gguf").unlink()
    with pytest.raises(TrainreadyError, match="converter failed on this `llama` model") as caught:
        exported(base)
    assert "FileNotFoundError" in caught.value.details


@pytest.mark.slow
def test_it_writes_the_projector_of_a_tower_that_has_no_mapping(exported, tree, tmp_path, monkeypatch):
    base = save_seeing(tmp_path / "base")
    run = save_run(tmp_path / "run", base, image_size=2 * TILE)
    with monkeypatch.context() as patch:
        patch.setattr(Vision, "trained_size", None)  # the converter's file has no such key
        assert exported(run, "gguf", "f16", output=str(tree / "prepared.gguf")).warnings == []
    monkeypatch.setattr(Vision, "mapping", None)

    with pytest.raises(BadInput, match="cannot convert the vision tower of a model of type `idefics3`"):
        exported(run)
    (tree / "conversion.py").write_text("TOWERS = ['Idefics3ForConditionalGeneration']")
    result = exported(run)
    assert result.image_check.loaded_by == "llama.cpp"
    assert Projector.read(Path(result.projector)).image_size == 2 * TILE
    assert saved_image_size(tree / "given") == 2 * TILE


def test_an_architecture_that_llama_cpp_cannot_convert(exported, tree, tmp_path):
    model = save_model(tmp_path / "model", "helium", head_dim=16)
    with pytest.raises(BadInput, match="cannot convert a model of type `helium`") as caught:
        exported(model)
    assert "--format merged" in caught.value.hint
    assert listing(tmp_path) == ["home", "model"]
    assert exported(model, "merged").check.deviation == 0

"""An export of a model that learnt from images keeps its sight, or fails. Others keep it if they can."""

import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.export.parts import listing, save_model
from tests.export.seeing import TILE, save_run, save_seeing
from tests.export.test_hub import hub  # noqa: F401
from tests.export.test_overwriting import edit
from tests.runtime.jobs import Place
from tests.runtime.test_image_runs import data_of
from trainready.core import receipts
from trainready.core.errors import BadInput, TrainreadyError
from trainready.core.reporter import Reporter
from trainready.export import cache, image_parity, parity
from trainready.llamacpp import provide
from trainready.llamacpp.projector import Projector
from trainready_runtime.export import adapters, projector
from trainready_runtime.export.image_prompt import draw
from trainready_runtime.export.merging import merge
from trainready_runtime.export.source_model import SourceModel
from trainready_runtime.models.gguf_siglip import Idefics3
from trainready_runtime.train import model_plan

pytestmark = pytest.mark.slow

FILES = ["mmproj-run-q8_0.gguf", "run-q8_0.Modelfile", "run-q8_0.gguf"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_seeing(tmp_path_factory.mktemp("projector") / "base")


@pytest.fixture(scope="module")
def run(base):
    return save_run(base.with_name("run"), base, image_size=TILE)


@pytest.fixture(scope="module")
def text_run(base):
    return save_run(base.with_name("text"), base, tower=False)


@pytest.fixture
def no_llama(home, monkeypatch):
    monkeypatch.setattr(provide, "local_llama", lambda *_: None)


def swap_queries_and_keys(monkeypatch):
    swapped = {
        "layers.{}.self_attn.q_proj": "v.blk.{}.attn_k",
        "layers.{}.self_attn.k_proj": "v.blk.{}.attn_q",
    }
    monkeypatch.setattr(Idefics3, "names", {**Idefics3.names, **swapped})


def leave_tower_adapter_out(monkeypatch):
    def untrained(source):
        return merge(SourceModel({**source.source, "adapter": None}, source.events))

    monkeypatch.setattr(projector, "merge", untrained)


def tile_otherwise(monkeypatch):
    write = Idefics3.write_settings

    def write_with_more_tiles(self, writer, config, images):
        write(self, writer, config, images)
        writer.add_vision_preproc_image_size(2 * TILE)

    monkeypatch.setattr(Idefics3, "token_limits", lambda *_: None)  # newer builds would obey these
    monkeypatch.setattr(Idefics3, "write_settings", write_with_more_tiles)


def test_the_result_the_modelfile_the_receipt_and_the_hub_know_both_files(hub, run, exported, tmp_path):  # noqa: F811
    result = exported(run, repository="zoe/run")
    assert listing(tmp_path) == FILES
    assert result.projector == str(tmp_path / FILES[0])
    assert result.bytes == sum((tmp_path / name).stat().st_size for name in FILES)
    assert result.image_check.loaded_by == "llama.cpp"
    assert Path(result.modelfile).read_text().startswith(f'FROM "./{FILES[2]}"\nFROM "./{FILES[0]}"\n')
    assert receipts.check(receipts.beside(Path(result.output))) == dict.fromkeys(FILES, True)
    assert Projector.read(Path(result.projector)).image_size == TILE

    assert hub.files[FILES[0]] == Path(result.projector).read_bytes()
    card = ModelCard(hub.files["README.md"].decode())
    assert card.data.pipeline_tag == "image-text-to-text"
    assert f'--mmproj "{FILES[0]}" --image-min-tokens 4 --image-max-tokens 4' in card.text


@pytest.mark.parametrize(
    ("plant", "words"),
    [
        (swap_queries_and_keys, "does not answer about an image like the trained model"),
        (leave_tower_adapter_out, "change to the vision tower is lost"),
        (tile_otherwise, r"llama.cpp makes \d+ tokens of the test image's prompt"),
    ],
)
def test_a_wrong_projector_fails_the_export(plant, words, run, exported, tmp_path, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(TrainreadyError, match=words) as caught:
        exported(run, "gguf", "f16")
    assert "--no-projector" in caught.value.hint
    assert listing(tmp_path) == []


def test_an_image_check_that_q8_0_disturbs_is_repeated_in_f16(run, exported, monkeypatch):
    judge = image_parity.judge_reply

    def strict_on_q8_0(*arguments):
        with monkeypatch.context() as patch:
            patch.setitem(parity.TOLERANCE, "q8_0", 1e-4)
            return judge(*arguments)

    monkeypatch.setattr(image_parity, "judge_reply", strict_on_q8_0)
    assert exported(run).image_check.tolerance == parity.TOLERANCE["f16"]


def test_a_gguf_adapter_has_the_towers_adapter_in_its_projector(run, exported):
    result = exported(run, "gguf-adapter")
    assert Path(result.projector).name == "mmproj-run-adapter-f16.gguf"
    assert result.image_check.loaded_by == "llama.cpp"


def test_a_run_on_text_keeps_a_projector_that_works(text_run, exported, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(provide, "local_llama", lambda *_: None)
        result = exported(text_run, output="out.gguf")
    assert Projector.read(Path(result.projector)).image_size is None
    assert '\n# FROM "./mmproj-out.gguf"\n' in Path(result.modelfile).read_text()

    def fail(*_):
        raise ValueError("no such tower")

    monkeypatch.setattr(projector, "write", fail)
    result = exported(text_run, output="out.gguf", overwrite=True)
    assert (result.projector, result.image_check) == (None, None)
    assert any("takes text only" in warning and "no such tower" in warning for warning in result.warnings)
    assert listing(tmp_path) == ["out.Modelfile", "out.gguf"]
    assert "mmproj" not in Path(result.modelfile).read_text()
    with pytest.raises(TrainreadyError, match="no such tower"):
        exported(text_run, output="other.gguf", with_projector=True)


def test_an_adapted_tower_is_never_dropped_unasked(base, exported, tmp_path, no_llama):
    blind = shutil.copytree(base, tmp_path / "blind", ignore=shutil.ignore_patterns("*processor_config.json"))
    foreign = save_run(tmp_path / "foreign", blind)
    with pytest.raises(BadInput, match="no image processor"):
        exported(foreign)
    assert exported(foreign, with_projector=False).projector is None


def test_only_our_own_unchanged_projector_is_replaced(run, exported, tmp_path, no_llama):
    file = tmp_path / FILES[0]
    file.write_bytes(b"theirs")
    with pytest.raises(BadInput, match="not known to be an earlier export"):
        exported(run, overwrite=True)
    file.unlink()
    exported(run)
    edited = edit(file)
    with pytest.raises(BadInput, match="has changed since it was exported"):
        exported(run, overwrite=True)
    warnings = exported(run, overwrite=True, with_projector=False).warnings
    assert any("is not of this export" in warning for warning in warnings)
    assert file.read_bytes() == edited


def test_the_cache_of_conversions_holds_the_projector_and_can_delete_it(run, home, exported, no_llama):
    model = cache.gguf_of(str(run), home, Reporter())
    assert listing(model.parent) == FILES
    assert exported(run, output=str(model), overwrite=True).projector
    cache.forget(run, home)
    assert not model.parent.exists()


def test_the_options_are_refused_where_they_mean_nothing(run, exported, tmp_path):
    with pytest.raises(BadInput, match="`--no-projector` is for GGUF"):
        exported(run, "merged", with_projector=False)
    with pytest.raises(BadInput, match="no vision tower"):
        exported(save_model(tmp_path / "llama"), with_projector=True)


@pytest.mark.parametrize("kind", ["adapter", "merged"])
@torch.no_grad()
def test_a_folder_loads_with_its_processor_in_plain_transformers(kind, base, run, exported):
    result = exported(run, kind)
    assert result.image_check.deviation < 0.001
    card = Path(result.output, "README.md").read_text()
    exec(card.partition("```python")[2].partition("```")[0], names := {})

    image = {"type": "image", "image": draw((90, 60))}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "What is it?"}]}]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
    inputs = names["processor"].apply_chat_template(messages, **options)
    stock = AutoProcessor.from_pretrained(base).apply_chat_template(messages, **options)
    assert (inputs.pixel_values.shape[1], stock.pixel_values.shape[1]) == (1, 5)  # tiles, at the run's size
    expected = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), run)(**inputs)
    torch.testing.assert_close(names["model"](**inputs).logits, expected.logits, atol=2e-3, rtol=0)


def test_a_merged_model_that_lost_the_towers_adapter_fails(run, exported, monkeypatch):
    def decoder_only(weights, adapter, tie, merge=adapters.merge):
        pairs = {name: pair for name, pair in adapter.pairs.items() if "text_model" in name}
        return merge(weights, adapters.Adapter(pairs, adapter.whole, adapter.rows), tie)

    monkeypatch.setattr(adapters, "merge", decoder_only)
    with pytest.raises(parity.AdapterLost, match="vision tower"):
        exported(run, "merged", "f32")


def test_a_run_that_trained_gemma_3s_projection_matrix_exports(exported, tmp_path, monkeypatch):
    """That matrix is a bare parameter, stored the other way round from a linear layer's."""
    monkeypatch.setattr(model_plan, "find_mismatch", lambda config: None)  # it has tests of its own
    place = Place(tmp_path, save_seeing(tmp_path / "gemma", "gemma3"))
    place.train(data=data_of(place), max_steps=2, batch_size=3, learning_rate=2e-2, train_vision=True)
    assert exported(tmp_path / "out", "gguf", "f16").image_check.deviation < 0.005

"""Runs that go on from an earlier run's adapter, checked against plain transformers and PEFT."""

import json
import math
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch import distributed
from transformers import AutoTokenizer

from tests.runtime.jobs import TEMPLATE, Place, save_tiny_model, sums
from tests.runtime.stages import PAIRS, plain_loss, plain_losses, plain_model, train_stage
from tests.runtime.tiny import ROWS, model_of
from tests.stored.test_format_1 import copy_into
from trainready.core.errors import BadInput
from trainready.export.card import model_card
from trainready.export.parity import ParityCheck
from trainready.export.request import make_request as export_request
from trainready.export.source import find_source
from trainready.train.request import make_request
from trainready_kernels import reference_operations
from trainready_runtime.backends.hf import HFBackend
from trainready_runtime.core.devices import Compute
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.stages import describe_stage
from trainready_runtime.train.distributed import World, shard
from trainready_runtime.train.objectives.base import batch_of
from trainready_runtime.train.reference import REFERENCE_FILE, ReferenceAdapter

CPU = Compute(torch.device("cpu"), torch.float32, fused_attention=True)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory, tiny_model):
    place = Place(tmp_path_factory.mktemp("first"), tiny_model)
    template = place.folder / "mine.jinja"
    template.write_text("{# mine #}" + TEMPLATE)
    train_stage(place, "sft", tiny_model, rank=4, chat_template=str(template))
    return place.folder / "sft"


@pytest.fixture
def sft(first_run, place):
    return shutil.copytree(first_run, place.folder / "sft")


def peft_adapter(place, **options):
    """Saves an adapter that PEFT made, with values that change the model."""
    config = LoraConfig(
        **{"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | options
    )
    get_peft_model(plain_model(place.model), config).save_pretrained(place.folder / "peft")
    AutoTokenizer.from_pretrained(place.model).save_pretrained(place.folder / "peft")
    return place.folder / "peft"


def dpo_loss(policy, reference):
    chosen, rejected = (
        plain_losses(reference, PAIRS, column)[0] - plain_losses(policy, PAIRS, column)[0]
        for column in ("chosen", "rejected")
    )
    return float(-torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_stage_begins_where_the_last_ended_and_does_not_need_it_afterwards(place, sft, method):
    (sft / "generation_config.json").write_text('{"eos_token_id": [0, 7]}')
    expected, base_weights = plain_loss(sft, sums(8)), (place.model / "model.safetensors").read_bytes()
    train_stage(place, "next", sft, method=method, learning_rate=1e-3)
    shutil.rmtree(sft)

    result = place.folder / "next"
    assert place.losses("next")[0] == pytest.approx(expected, rel=1e-5)
    assert plain_loss(result, sums(8)) < expected
    assert "{# mine #}" in AutoTokenizer.from_pretrained(result).chat_template
    assert json.loads((result / "generation_config.json").read_text())["eos_token_id"] == [0, 7]
    assert (place.model / "model.safetensors").read_bytes() == base_weights
    assert find_source(str(result)).base == str(place.model)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["engine", "patched", "generic"])
def test_dpos_reference_is_the_earlier_stage_also_after_resuming_without_it(place, sft, backend, monkeypatch):
    monkeypatch.setattr("trainready_runtime.train.setup.choose_backend", lambda *_, **__: backend)
    options = {"rows": PAIRS, "method": "dpo"}
    train_stage(place, "dpo", sft, stop_after=1, **options)
    expected = dpo_loss(place.folder / "dpo/checkpoints/step-000001", sft)
    shutil.rmtree(sft)
    resumed = train_stage(place, "dpo", sft, resume=True, **options)

    assert expected < 0.9 * math.log(2)
    assert place.losses("dpo") == pytest.approx([math.log(2), expected], rel=1e-4)
    assert list(map(describe_stage, resumed.of_kind("planned")[0]["plan"]["stages"])) == ["sft (lora)"]


def test_grpo_measures_its_kl_from_the_earlier_stage(place, sft):
    options = {"reward": ("short",), "beta": 0.1, "generations": 2, "max_new_tokens": 4, "four_bit": True}
    train_stage(place, "grpo", sft, method="grpo", **options)
    first, second = (line["kl"] for line in place.metrics("grpo"))
    assert first == pytest.approx(0, abs=1e-7) and second > 1e-5


def test_only_the_policy_has_dropout():
    model = model_of("llama").cpu()
    for name, module in model.named_modules():
        if name.endswith("lora_dropout"):
            module["default"] = torch.nn.Dropout(0.5)
    reference = ReferenceAdapter(HFBackend(model, CPU, reference_operations()), model)
    first, second, policy = (reference.losses(batch_of(ROWS), adapters=each) for each in (False, False, True))
    assert first == second != policy


@pytest.mark.linux
def test_the_reference_is_swapped_saved_and_restored_under_fsdp(tmp_path):
    model, batch = model_of("llama").cpu(), batch_of(ROWS)
    backend = HFBackend(model, CPU, reference_operations())
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        shard(backend, CPU, World(CPU.device))
        first = ReferenceAdapter(backend, model)
        save_file(first.gather(), tmp_path / REFERENCE_FILE)
        with torch.no_grad():
            before = backend.losses(batch)
            for parameter in first.parameters.values():
                parameter.mul_(2)
            after, resumed = backend.losses(batch), ReferenceAdapter(backend, model)
            resumed.restore(tmp_path)
            assert resumed.losses(batch, adapters=False) == before != after == resumed.losses(batch)
    finally:
        distributed.destroy_process_group()


@pytest.mark.slow
def test_anyones_lora_adapter_is_a_first_stage_and_the_card_names_the_chain(place):
    adapter = peft_adapter(place, rank_pattern={"v_proj": 3}, alpha_pattern={"q_proj": 20}, lora_dropout=0.3)
    train_stage(place, "second", adapter)
    assert place.losses("second")[0] == pytest.approx(plain_loss(adapter, sums(8)), rel=1e-5)

    train_stage(place, "third", place.folder / "second/checkpoints/step-000002", method="qlora", max_steps=1)
    request = export_request(find_source(str(place.folder / "third")), output=str(place.folder / "a.gguf"))
    card = model_card(request, ParityCheck("gguf", 1, 1, 0.0, 0.1), None, "AutoModelForCausalLM")
    assert "| earlier stages | an adapter from elsewhere, then lora |" in card
    assert str(place.folder) not in card


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"use_dora": True}, "`use_dora`"),
        ({"modules_to_save": ["norm"]}, "`modules_to_save`"),
        ({"init_lora_weights": "pissa"}, "`pissa`"),
        ({"trainable_token_indices": [1]}, "`trainable_token_indices`"),
    ],
)
def test_an_adapter_that_would_be_computed_wrongly_is_refused_by_name(place, options, problem):
    with pytest.raises(Failure, match=problem):
        train_stage(place, "next", peft_adapter(place, **options))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "full"])
def test_trained_token_rows_carry_over(place, method):
    adapter = peft_adapter(place, trainable_token_indices={"model.embed_tokens": [0]})
    train_stage(place, "second", adapter)
    train_stage(place, "third", place.folder / "second", method=method, max_steps=1)
    assert place.losses("third")[0] == pytest.approx(plain_loss(place.folder / "second", sums(8)), rel=1e-5)


@pytest.mark.slow
def test_the_first_releases_run_and_checkpoint_are_first_stages(place):
    copy_into(place.folder)
    rows = list(map(json.loads, (place.folder / "data.jsonl").read_text().splitlines()))
    starts = {"run": "lora-run", "checkpoint": "lora-run/checkpoints/step-000003", "base": "model"}
    for name, start in starts.items():
        train_stage(place, name, place.folder / start, rows=rows, max_steps=1)
    assert place.losses("run") == place.losses("checkpoint") != place.losses("base")


def test_a_base_model_that_has_changed_or_moved_is_noticed(place):
    base = save_tiny_model(place.folder / "base")
    train_stage(place, "first", base, max_steps=1)
    first, moved = place.folder / "first", base.rename(place.folder / "moved")
    with pytest.raises(BadInput, match="is not there"):
        train_stage(place, "next", first)
    save_tiny_model(base, initializer_range=0.2)
    with pytest.raises(Failure, match="are not those that"):
        train_stage(place, "next", first)
    assert train_stage(place, "next", moved, from_adapter=str(first), max_steps=1).notices == []


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"rank": 8}, "`--rank` cannot change.* it is 4"),
        ({"alpha": 1.0}, "`--alpha` cannot change"),
        ({"targets": ("q_proj",)}, "`--targets` cannot change.* it is all-linear"),
        ({"rslora": True}, "`--rslora` cannot change"),
        ({"output": "sft", "overwrite": True}, "overlaps"),
        ({"output": "sft/next"}, "overlaps"),
        ({"model": "sft/checkpoints/step-000002", "output": "sft", "overwrite": True}, "overlaps"),
        ({"from_adapter": "sft"}, "both"),
    ],
)
@pytest.mark.usefixtures("sft")
def test_options_that_conflict_with_the_earlier_stage_are_refused(place, options, problem, monkeypatch):
    monkeypatch.chdir(place.folder)
    given = {"model": "sft", "data": place.data(sums(2)), "output": "next", "rank": 4}
    assert make_request(given).settings.model == str(place.model)
    with pytest.raises(BadInput, match=problem):
        make_request(given | options)


def test_an_unfinished_run_is_refused_with_its_checkpoint(place, sft):
    (sft / "adapter_config.json").unlink()
    with pytest.raises(BadInput, match="has not finished") as caught:
        train_stage(place, "next", sft)
    assert "step-000002" in str(caught.value.hint)

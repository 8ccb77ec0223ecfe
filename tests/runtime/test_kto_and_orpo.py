"""KTO and ORPO: their losses against TRL's, and whole runs."""

import copy

import numpy as np
import pytest
from datasets import Dataset
from transformers import AutoTokenizer

from tests.runtime.jobs import sums
from tests.runtime.tiny import FP32, gradients, model_of, network_of, worst_error
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.examples import Row
from trainready_runtime.data.labels import read_label
from trainready_runtime.data.records import BadRow
from trainready_runtime.models.lora import trained_parameters
from trainready_runtime.ops.batches import continued
from trainready_runtime.train.distributed import World
from trainready_runtime.train.objectives.kto import KTO, label_weights
from trainready_runtime.train.objectives.orpo import ORPO
from trainready_runtime.train.rows import Reader
from trainready_runtime.train.trainer import Trainer

PROMPTS = [[5], [7, 3, 9], [40, 39, 38, 37, 36], [11, 12]]
ANSWERS = [list(range(3, 12)), [3, 7], [50, 51, 52, 53], [20, 8, 8]]
OTHER_ANSWERS = [[30, 4], [9, 9, 14, 15, 16], [6], [21, 22, 23]]
LABELS = [True, False, False, False]


def trl_trainer(trainer_class, config_class, place, model, row, **options):
    """Returns TRL's trainer for a copy of the model. It wants data, though each test passes its own batch."""
    tokenizer = AutoTokenizer.from_pretrained(place.model, pad_token="</s>")
    config = config_class(
        place.folder / "trl",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        **options,
    )
    data = Dataset.from_list([row] * 2)
    return trainer_class(copy.deepcopy(model), args=config, train_dataset=data, processing_class=tokenizer)


def assert_step_matches(model, objective, rows, trl, loss):
    """Compares one step, in several micro-batches on each backend, with TRL's loss. Returns its metrics."""
    expected = gradients(loss, trained_parameters(trl.model))
    for name in "engine", "patched", "generic":
        backend, parameters = network_of(name, model, plan=MemoryPlan(tokens=14))
        assert len(backend.groups(rows)) > 1
        trainer = Trainer(
            backend=backend,
            parameters=list(parameters.values()),
            compute=FP32,
            world=World(FP32.device),
            settings=Settings(max_grad_norm=0),
            objective=objective,
        )
        metrics = trainer.step(1, rows, learning_rate=0)
        assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
        assert worst_error({name: each.grad.cpu() for name, each in parameters.items()}, expected) < 1e-3
    return metrics


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ratio", "answers", "is_clamped"), [(1.0, ANSWERS[::-1], True), (None, OTHER_ANSWERS, False)]
)
def test_kto_has_trls_loss_and_gradients(place, ratio, answers, is_clamped):
    from trl import KTOConfig, KTOTrainer

    model, (desirable, undesirable) = model_of("llama"), label_weights(np.array(LABELS), ratio)
    assert (desirable, undesirable) == pytest.approx((1, 1) if ratio else (2, 2 / 3))
    options = {
        "beta": 0.3,
        "max_length": 11,
        "desirable_weight": desirable,
        "undesirable_weight": undesirable,
    }
    trl = trl_trainer(
        KTOTrainer, KTOConfig, place, model, {"prompt": "a", "completion": "b", "label": True}, **options
    )
    trl.model.delete_adapter("ref")  # so that its reference is the base model, and not this random adapter
    examples = [
        {
            "prompt_ids": PROMPTS[n],
            "completion_ids": answers[n],
            "KL_completion_ids": answers[n - 1],
            "label": label,
        }
        for n, label in enumerate(LABELS)
    ]
    loss = trl.compute_loss(trl.model.train(), trl.data_collator(examples))
    rows = [Row((continued(PROMPTS[n], answers[n]),), {"label": label}) for n, label in enumerate(LABELS)]
    metrics = assert_step_matches(model, KTO(0.3, 11, desirable, undesirable), rows, trl, loss)
    assert [metrics["kl"]] == pytest.approx(trl._metrics["train"]["kl"], rel=1e-3)
    assert (metrics["kl"] == 0) == is_clamped


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_orpo_has_trls_loss_and_gradients(place):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    model, row = model_of("llama"), {"prompt": "a", "chosen": "b", "rejected": "c"}
    trl = trl_trainer(ORPOTrainer, ORPOConfig, place, model, row, beta=0.7, remove_unused_columns=False)
    rows, examples = [], []
    for prompt, chosen, rejected in zip(PROMPTS, ANSWERS, OTHER_ANSWERS, strict=True):
        rows.append(Row((continued(prompt, chosen), continued(prompt, rejected)), {}))
        examples.append({})
        for side, answer in ("chosen", chosen), ("rejected", rejected):
            examples[-1][f"{side}_input_ids"] = prompt + answer
            examples[-1][f"{side}_attention_mask"] = [1] * len(prompt + answer)
            examples[-1][f"{side}_labels"] = [-100] * len(prompt) + answer
    loss, expected = trl.get_batch_loss_metrics(trl.model, trl.data_collator(examples))
    metrics = assert_step_matches(model, ORPO(0.7), rows, trl, loss)
    for ours, theirs in (
        ("sft_loss", "nll_loss"),
        ("accuracy", "rewards/accuracies"),
        ("margin", "log_odds_chosen"),
    ):
        assert metrics[ours] == pytest.approx(expected[theirs], rel=1e-3)


def labelled(count):
    rows = [row | {"label": "👍"} for row in sums(count)]
    return rows + [{"prompt": row["prompt"], "completion": "no idea", "label": 0} for row in rows[::2]]


def pairs(count):
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no idea"} for row in sums(count)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("method", "rows"), [("kto", labelled(14)), ("orpo", pairs(20))])
def test_a_later_stage_learns_the_preference_and_resumes(place, method, rows):
    place.train("first", max_steps=1)
    options = {"method": method, "data": place.data(rows, "more.jsonl"), "validation": 4, "validate_every": 8}
    options |= {"from_adapter": str(place.folder / "first"), "max_steps": 8, "learning_rate": 1e-2}
    place.train("unbroken", **options)
    place.train(stop_after=3, **options)
    place.train(resume=True, **options)
    assert place.losses() == pytest.approx(place.losses("unbroken"), rel=1e-5)
    first, *_, last = place.metrics()
    assert method == "orpo" or first["loss"] == pytest.approx(0.5)  # the reference is the first stage
    assert last["validation_accuracy"] == 1
    assert last["validation_loss"] < 0.9 * first["initial_validation_loss"]


def test_kto_holds_out_all_the_answers_to_a_prompt(place, tmp_path):
    answers = {"yes": True, " no": False, "never": False}
    rows = [
        {"prompt": f"{number}?", "completion": answer, "label": label}
        for answer, label in answers.items()
        for number in range(8)
    ]
    settings = Settings(model=str(place.model), data=place.data(rows), output="", method="kto", validation=3)
    tokenizer = AutoTokenizer.from_pretrained(place.model)
    data = Reader(settings, tokenizer, tmp_path / "scratch", print, None).read(64)
    assert len(data.validation) == 3 * len(answers)
    assert set(data.validation.indexes % 8).isdisjoint(data.training.indexes % 8)
    with pytest.raises(Failure, match="would hold out all 8 prompts"):
        place.train(method="kto", data=settings.data, validation=8, dry_run=True)


def test_kto_trains_the_last_answer_and_does_not_resume_with_other_labels(place):
    turns = [
        {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "wxyz", strict=True)
    ]
    rows = [{"messages": turns, "feedback": "Thumbs down"}] * 2
    run = place.train(method="kto", data=place.data(rows), stop_after=1)
    sample = run.of_kind("planned")[0]["samples"][0]
    assert sample["label"] == "undesirable"
    assert [text for text, trained in sample["pieces"] if trained] == ["z</s>"]
    assert any("every row is labelled as undesirable" in notice for notice in run.notices)
    with pytest.raises(Failure, match="has changed since the checkpoint"):
        place.train(method="kto", data=place.data([rows[0], rows[0] | {"feedback": "good"}]), resume=True)
    with pytest.raises(Failure, match="line 2: the row has no label"):
        place.train(method="kto", data=place.data([rows[0], {"messages": turns}]), dry_run=True)


def test_labels_are_read_as_people_spell_them():
    assert all(
        read_label(each, "label") for each in (True, 1, 1.0, "+1", " TRUE", "Yes", "thumbs-up", "👍🏽")
    )
    assert not any(
        read_label(each, "label") for each in (False, 0, -1, "0.0", "N", "bad", "thumbs_down", "👎")
    )
    for value in 2, 0.5, "maybe", "", None:
        with pytest.raises(BadRow):
            read_label(value, "label")

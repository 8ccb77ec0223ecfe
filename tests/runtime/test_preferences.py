"""DPO and GRPO."""

import math

import pytest
import torch

from tests.runtime.jobs import save_tiny_model, sums
from tests.runtime.tiny import ROWS, gradients, model_of, network_of, transformers_loss, worst_error
from trainready_runtime.backends.base import Sampling
from trainready_runtime.backends.engine.backend import Engine
from trainready_runtime.core.errors import Failure
from trainready_runtime.data.examples import Row
from trainready_runtime.models.lora import trained_parameters
from trainready_runtime.train.objectives.dpo import DPO
from trainready_runtime.train.objectives.grpo import GRPO
from trainready_runtime.train.objectives.rewards import load_rewards

pytestmark = pytest.mark.slow

DIGITS = "def digits(completions, **columns):\n    return [sum(map(str.isdigit, c)) for c in completions]\n"


def test_dpo_has_the_papers_loss_and_gradients():
    model = model_of("llama")
    network, parameters = network_of("engine", model)
    actual = DPO(0.3).sums(network, [Row(ROWS[0].examples + ROWS[2].examples, {})])["loss"]
    with torch.no_grad(), model.disable_adapter():
        before = [transformers_loss(model, [row]) for row in ROWS[::2]]
    chosen, rejected = (
        loss - transformers_loss(model, [row]) for loss, row in zip(before, ROWS[::2], strict=True)
    )
    expected = torch.log1p(torch.exp(-0.3 * (chosen - rejected)))
    assert actual.item() == pytest.approx(expected.item(), rel=1e-3)
    assert worst_error(gradients(actual, parameters), gradients(expected, trained_parameters(model))) < 1e-3


def test_grpo_weighs_each_answer_by_its_advantage():
    model, advantages = model_of("llama"), [1.5, -0.25, -1.25]
    network, parameters = network_of("engine", model)
    rows = [Row(row.examples, {"advantage": each}) for row, each in zip(ROWS, advantages, strict=True)]
    actual = GRPO(None, [], 3, Sampling(9, 1.0, (2,)), 0.0).sums(network, rows)["loss"]
    expected = sum(row.fields["advantage"] * transformers_loss(model, [row]) for row in rows)
    assert worst_error(gradients(actual, parameters), gradients(expected, trained_parameters(model))) < 1e-3


def test_dpo_learns_the_preference(place):
    pairs = [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no idea"} for row in sums(24)
    ]
    place.train(method="dpo", data=place.data(pairs), validation=4, four_bit=True)
    assert place.losses()[0] == pytest.approx(math.log(2), rel=1e-4)
    assert place.metrics()[-1]["validation_accuracy"] == 1 and place.metrics()[-1]["validation_loss"] < 0.4


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_grpo_raises_the_reward_and_leaves_the_base_weights_as_they_were(place, kind, monkeypatch):
    place.model, frozen, generate = save_tiny_model(place.folder / "model", kind), [], Engine.generate

    @torch.no_grad()
    def watched(self, *arguments):
        projections = [each for block in self.stack.blocks for each in (block.in_proj, block.out_proj)]
        frozen.append(
            torch.cat([each.matrix().whole[: each.outputs, : each.inputs].flatten() for each in projections])
        )
        return generate(self, *arguments)

    monkeypatch.setattr(Engine, "generate", watched)
    (file := place.folder / "mine.py").write_text(DIGITS)
    options = {"max_steps": 25, "max_new_tokens": 6, "learning_rate": 2e-2, "beta": 0.01, "batch_size": 4}
    place.train(method="grpo", reward=(str(file), "short"), **options)
    rewards = [line["reward/digits"] for line in place.metrics()]
    assert sum(rewards[-5:]) > 3 * sum(rewards[:5])
    assert place.metrics()[0]["kl"] == 0 < place.metrics()[-1]["kl"]
    assert kind == "gpt2" or torch.equal(frozen[0], frozen[-1])


def test_a_stopped_grpo_run_samples_the_same_completions(place):
    options = {"method": "grpo", "reward": ("short",), "max_new_tokens": 5, "max_steps": 3, "validation": 2}
    place.train("unbroken", **options)
    place.train(stop_after=1, **options)
    place.train(resume=True, **options)
    for name in "reward", "validation_reward":
        assert place.metrics()[-1][name] == pytest.approx(place.metrics("unbroken")[-1][name])


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("exact", " 1,250 Apples.\n", "1,250 apples, I think"),
        ("contains", "So 1,250 apples it is", "11,250 apples"),
        ("number", "From 3 we get 1250.0.", "1250 or 12"),
        ("json", '{"a": 1}', "12"),
        ("think", "<think>\nhm</think> so", "<think>hm</think>"),
    ],
)
def test_built_in_rewards(name, good, bad):
    assert load_rewards([name])[0].scores([{"Answer": "1,250 apples"}] * 2, [good, bad]) == [1, 0]


def test_a_users_reward_gets_the_columns_and_messages_as_in_trl(tmp_path):
    (file := tmp_path / "r.py").write_text(
        "from json import loads\ndef helper(text): ...\n"
        "def same(completions, city):\n"
        "    return [c[0]['content'] == x or None for c, x in zip(completions, city)]\n"
    )
    (reward,) = load_rewards([str(file)])
    assert reward.scores(
        [{"prompt": [{"role": "user", "content": "?"}], "city": "Oslo"}] * 2, ["Oslo", "Rome"]
    ) == [1, 0]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def f(:", "cannot be run"),
        ("import absent_package", "r.py, line 1: ModuleNotFoundError"),
        ("def f(text): ...", "no function that takes `completions`"),
        ("def f(completions, label): ...", "missing a required argument: 'label'"),
        ("def f(completions):\n    return 1 / 0", "r.py, line 2: ZeroDivisionError"),
        ("def f(completions): return 1", "returned 1 for 2 completions"),
        ("def f(completions): return [1, float('nan')]", r"returned \[1, nan\]"),
    ],
)
def test_a_reward_that_is_wrong_is_named(tmp_path, source, words):
    (file := tmp_path / "r.py").write_text(source)
    with pytest.raises(Failure, match=words) as caught:
        load_rewards([str(file)])[0].scores([{"prompt": "?"}] * 2, ["a", "b"])
    assert caught.value.blame == "input"


def grpo_with(place, source, **options):
    (file := place.folder / "r.py").write_text(source)
    return place.train(method="grpo", reward=(str(file),), max_new_tokens=4, generations=2, **options)


def test_a_dry_run_tries_the_reward_and_only_a_wrong_shape_fails_it(place):
    with pytest.raises(Failure, match="returned 1 for 2 completions"):
        grpo_with(place, "def f(completions): return 1", dry_run=True)
    for result in "list(map(int, completions))", "[float('nan')] * 2":
        (notice,) = grpo_with(place, f"def f(completions): return {result}", dry_run=True).notices
        assert notice.startswith("on the sample answer")


# The first call is the trial. With validation, the second is the baseline, and the fourth follows step 1.
@pytest.mark.parametrize(("validation", "step"), [(0, 2), (2, 1)])
def test_a_reward_that_fails_late_costs_no_step(place, validation, step):
    late = DIGITS.replace("    return", "    1 / next(CALLS)\n    return") + "CALLS = iter([1, 1, 1, 0])"
    with pytest.raises(Failure, match="ZeroDivisionError"):
        grpo_with(place, late, validation=validation)
    run = grpo_with(place, DIGITS, validation=validation, resume=True)
    assert run.of_kind("training")[0]["after_step"] == step
    assert [line["step"] for line in place.metrics()] == [1, 2, 3, 4, 5, 6]

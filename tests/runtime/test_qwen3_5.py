"""What is particular to Qwen3.5. test_families.py compares it with transformers, as it does every family."""

import math

import pytest
import torch

from tests.runtime import test_backends
from tests.runtime.cuda_graphs import assert_graphs_change_nothing, graphs  # noqa: F401
from tests.runtime.jobs import save_tiny_model, sums
from tests.runtime.test_preferences import DIGITS
from tests.runtime.tiny import (
    assert_matches_transformers,
    config_of,
    gradients,
    model_of,
    network_of,
    transformers_loss,
    worst_error,
)
from tests.support.triton_mode import HAS_TRITON
from trainready_kernels import reference_operations, triton_operations
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.examples import Row
from trainready_runtime.models.families import find_spec
from trainready_runtime.models.families.qwen3_5_text import TINY_TEXT
from trainready_runtime.models.loading import meta_model
from trainready_runtime.models.lora import trained_parameters
from trainready_runtime.ops.batches import continued
from trainready_runtime.ops.operations import choose_operations
from trainready_runtime.train.objectives.base import batch_of

NAME = "qwen3_5_text"


@pytest.fixture
def qwen(place):
    sizes = {key: value for key, value in TINY_TEXT.items() if key != "vocab_size" and "token" not in key}
    place.model = save_tiny_model(place.folder / "model", NAME, **sizes)
    return place


@pytest.mark.parametrize("backend_name", ["engine", "patched"])
def test_examples_that_span_chunks_pass_nothing_to_each_other(backend_name):
    model = model_of(NAME)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data -= 4  # so that a state lasts for a whole chunk
    rows = [Row((continued([1], torch.randint(3, 64, [n]).tolist()),), {}) for n in (131, 1, 64, 2, 65)]
    backend, parameters = network_of(backend_name, model)
    actual, expected = backend.losses(batch_of(rows)), transformers_loss(model, rows)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    assert worst_error(gradients(actual, parameters), gradients(expected, trained_parameters(model))) < 1e-3


@pytest.mark.parametrize("targets", [("q_proj", "v_proj"), ("in_proj_a", "out_proj")], ids=",".join)
def test_adapters_on_some_projections(targets):
    assert_matches_transformers("engine", model_of(NAME, Settings(rank=3, targets=targets)))


def test_bf16_is_as_close_to_fp32_as_pefts_own():
    test_backends.test_bf16_is_as_close_to_fp32_as_pefts_own(NAME)


@pytest.mark.slow
@pytest.mark.usefixtures("graphs")
def test_cuda_graphs_change_nothing():
    assert_graphs_change_nothing(model_of(NAME), MemoryPlan(chunk_tokens=30))


def test_another_activation_takes_the_generic_path():
    spec, reason = find_spec(meta_model(config_of(NAME, hidden_act="gelu")))
    assert (spec, reason) == (None, "we have no kernel for a convolution followed by `gelu`")


@pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
def test_kernels_that_failed_verification_give_way_to_the_reference():
    gpu = torch.device("cuda")
    assert choose_operations(gpu, {}) == triton_operations()
    chosen = choose_operations(gpu, {"delta_net"})
    assert chosen.delta_net == reference_operations().delta_net
    assert chosen.passes == triton_operations().passes


@pytest.mark.slow
def test_dpo_learns_on_four_bit_weights(qwen):
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in sums(24)]
    assert qwen.train(method="dpo", data=qwen.data(pairs), validation=4, four_bit=True).plan["path"] == "fast"
    assert qwen.losses()[0] == pytest.approx(math.log(2), rel=1e-4)
    assert qwen.metrics()[-1]["validation_accuracy"] == 1


@pytest.mark.slow
def test_grpo_samples_and_moves_away_from_the_base_model(qwen):
    (file := qwen.folder / "mine.py").write_text(DIGITS)
    options = {"max_steps": 3, "max_new_tokens": 6, "learning_rate": 2e-2, "beta": 0.01, "batch_size": 4}
    assert qwen.train(method="grpo", reward=(str(file),), **options).plan["path"] == "fast"
    assert qwen.metrics()[0]["kl"] == 0 < qwen.metrics()[-1]["kl"]

"""What is particular to Gemma 4. test_families.py compares it with transformers, as it does every family."""

import math
import weakref
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.runtime import test_backends
from tests.runtime.cuda_graphs import assert_graphs_change_nothing, graphs  # noqa: F401
from tests.runtime.jobs import save_tiny_model, sums
from tests.runtime.test_preferences import DIGITS
from tests.runtime.tiny import (
    BATCH,
    FP32,
    assert_matches_transformers,
    config_of,
    gradients,
    lean_plan,
    model_of,
    network_of,
    transformers_loss,
    worst_error,
)
from trainready_kernels import reference_operations
from trainready_runtime.backends.engine.backend import Engine
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.examples import Row
from trainready_runtime.models.blocks.mixer import Mixer
from trainready_runtime.models.families import find_spec
from trainready_runtime.models.families.gemma4_text import TINY_PER_LAYER
from trainready_runtime.models.loading import load_model, meta_model
from trainready_runtime.models.lora import add_adapters, trained_parameters
from trainready_runtime.ops import attention, sliced_attention
from trainready_runtime.ops.attention import Attention
from trainready_runtime.ops.batches import continued
from trainready_runtime.train.objectives.base import batch_of

PER_LAYER, DENSE, EXPERTS = "gemma4_text", "gemma4_unified_text", "gemma4_text with experts"


@pytest.fixture
def gemma(place):
    sizes = {
        key: value for key, value in TINY_PER_LAYER.items() if key != "vocab_size" and "token" not in key
    }
    place.model = save_tiny_model(place.folder / "model", PER_LAYER, **sizes)
    return place


@pytest.mark.slow
@pytest.mark.parametrize("backend_name", ["engine", "patched"])
@pytest.mark.parametrize("name", [PER_LAYER, DENSE, EXPERTS])
def test_heads_of_512_and_layer_scalars_on_examples_that_span_slices(name, backend_name):
    model = model_of(name, global_head_dim=512)
    for index, layer in enumerate(model.get_base_model().get_decoder().layers):
        layer.layer_scalar.fill_(0.6 + 0.2 * index)
        layer.self_attn.q_norm.weight.data /= 8  # or each softmax is all but one-hot
    rows = [Row((continued([1], torch.randint(3, 64, [n]).tolist()),), {}) for n in (131, 1, 64, 2, 65)]
    backend, parameters = network_of(backend_name, model)
    actual, expected = backend.losses(batch_of(rows)), transformers_loss(model, rows)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    assert worst_error(gradients(actual, parameters), gradients(expected, trained_parameters(model))) < 1e-3


@pytest.mark.parametrize("name", [PER_LAYER, DENSE])
def test_kept_outputs_spare_their_recomputation_and_change_nothing(name, monkeypatch):
    """At the real heads' sizes and in bf16, so that a GPU uses the kernels that it trains with."""
    model = model_of(name, head_dim=256, global_head_dim=512)
    lean, compute = lean_plan(model), replace(FP32, dtype=torch.bfloat16)
    calls = Counter()

    def count(owner, attribute, label):
        real = getattr(owner, attribute)
        monkeypatch.setattr(owner, attribute, lambda *each: calls.update([label]) or real(*each))

    count(sliced_attention, "_attend", "attention")
    count(attention, "_packed", "attention")
    count(Mixer, "finish", "branch")

    def run(**changes):
        backend, parameters = network_of("engine", model, compute, replace(lean, **changes))
        loss = backend.losses(BATCH)
        calls.clear()
        return gradients(loss, parameters), set(calls)

    expected, recomputed = run(checkpointed_blocks=frozenset())
    assert not recomputed
    for keep in {"attention", "branch"}, {"attention"}, {"branch"}, set():
        actual, recomputed = run(kept=dict.fromkeys(lean.checkpointed_blocks, keep))
        assert recomputed == {"attention", "branch"} - keep
        assert worst_error(actual, expected) < 2**-6


def test_a_pass_without_backward_leaves_no_side_tensors_behind():
    backend, _ = network_of("engine", model_of(PER_LAYER))
    tokens = BATCH.tokens.to(FP32.device)
    context = backend.context(BATCH, BATCH.positions, {})
    backend.spec.first_hidden(BATCH.tokens, backend.embed(tokens), context)
    side = weakref.ref(next(iter(context.side.values())))
    del context
    assert side() is None


@pytest.mark.parametrize("targets", [("k_proj",), ("per_layer_model_projection",)], ids=",".join)
def test_gradients_reach_adapters_through_side_tensors(targets):
    model = model_of(PER_LAYER, Settings(rank=3, targets=targets))
    assert_matches_transformers("engine", model, plan=lean_plan(model))


@pytest.mark.parametrize("name", [PER_LAYER, DENSE])
def test_bf16_is_as_close_to_fp32_as_pefts_own(name):
    test_backends.test_bf16_is_as_close_to_fp32_as_pefts_own(name)


@pytest.mark.usefixtures("graphs")
def test_cuda_graphs_change_nothing():
    model = model_of(PER_LAYER)
    assert_graphs_change_nothing(model, lean_plan(model))


def test_a_model_that_has_no_keys_of_its_own_takes_the_generic_path():
    spec, reason = find_spec(meta_model(config_of(PER_LAYER, num_kv_shared_layers=5)))
    assert (spec, reason) == (None, "it reads the keys and values of another model")


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it reads Linux's list of mappings")
def test_the_per_layer_table_stays_mapped_from_its_file(gemma):
    model = add_adapters(load_model(Path(gemma.model), FP32, as_stored=True), Settings())
    engine = Engine(model, FP32, reference_operations(), Attention(), MemoryPlan())
    address = engine.spec.side_inputs.table.module.weight.data_ptr()
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            assert line.endswith("model.safetensors")
            return
    pytest.fail("the table is not in host memory")


@pytest.mark.slow
def test_dpo_learns_on_four_bit_weights(gemma):
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in sums(24)]
    assert (
        gemma.train(method="dpo", data=gemma.data(pairs), validation=4, four_bit=True).plan["path"] == "fast"
    )
    assert gemma.losses()[0] == pytest.approx(math.log(2), rel=1e-4)
    assert gemma.metrics()[-1]["validation_accuracy"] == 1


@pytest.mark.slow
def test_grpo_samples_and_moves_away_from_the_base_model(gemma):
    (file := gemma.folder / "mine.py").write_text(DIGITS)
    options = {"max_steps": 3, "max_new_tokens": 6, "learning_rate": 2e-2, "beta": 0.01, "batch_size": 4}
    assert gemma.train(method="grpo", reward=(str(file),), **options).plan["path"] == "fast"
    assert gemma.metrics()[0]["kl"] == 0 < gemma.metrics()[-1]["kl"]

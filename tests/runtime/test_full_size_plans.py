"""Plans for small cards, against what the engine really allocates at a model's full size."""

from dataclasses import replace

import pytest
import torch

from tests.runtime.test_memory import CARD, FLASH, GIB
from trainready_runtime.backends.engine.planner import plan_engine
from trainready_runtime.backends.memory import Workload
from trainready_runtime.bench.shapes import SHAPES
from trainready_runtime.core.settings import Settings
from trainready_runtime.models import lora
from trainready_runtime.models.families import describe
from trainready_runtime.models.loading import meta_model
from trainready_runtime.train.memory_planner import describe_model

pytest.importorskip("triton")


def workload(shape, longest=2048, four_bit=False):
    model = meta_model(SHAPES[shape].config())
    spec, sizes = describe(model), describe_model(model, 0)
    with torch.device("meta"):
        adapters = lora.trained_parameters(lora.add_adapters(model, Settings())).values()
    sizes["trained_parameters"] = sum(each.numel() for each in adapters)
    return Workload(**sizes, spec=spec, longest=longest, step_tokens=16384, triton=True, four_bit=four_bit)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "gib", "longest", "four_bit", "most_share"),
    [
        ("Llama-3.1-8B", 6, 2048, False, 0.9),
        ("Qwen3.5-9B", 6, 2048, False, 0.9),
        ("Gemma-4-12B", 8, 2048, False, 0.9),
        ("Gemma-4-12B", 8, 16384, True, 0.9),
        ("Gemma-4-E2B", 4, 2048, False, 0.9),
        ("Qwen3-30B-A3B", 12, 2048, True, 0.97),  # mostly adapters and their state, which need no reserve
    ],
)
def test_a_capped_plan_covers_the_peak_with_little_to_spare(shape, gib, longest, four_bit, most_share):
    from tests.runtime.simulated_vram import simulate_step

    config, work = SHAPES[shape].config(), workload(shape, longest, four_bit)
    plan = plan_engine(work, replace(CARD, free=gib * GIB), None, None)
    assert plan.bytes <= gib * GIB
    allocations = simulate_step(config, plan, FLASH, work.longest, four_bit=four_bit)
    # The rest is for the libraries' workspaces and for fragmentation.
    assert 0.7 * plan.bytes < allocations.peak < most_share * gib * GIB, allocations.where


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "gib", "disk"), [("Qwen3.5-9B", 6, 0), ("Qwen3.5-27B", 12, 3e9)])
def test_chunks_let_a_step_stream_the_weights_once(shape, gib, disk):
    budget = replace(CARD, free=gib * GIB, host=32 * GIB, disk=disk, separate_host=True)
    plan = plan_engine(workload(shape), budget, None, None)
    assert plan.bytes <= budget.free and plan.chunk_tokens < plan.tokens == 16384


@pytest.mark.slow
def test_the_leanest_plan_saves_only_each_blocks_input():
    work = workload("Gemma-4-12B")
    plan = plan_engine(work, replace(CARD, link=0), None, None)
    assert plan.saved_token_bytes == work.blocks * work.hidden * work.itemsize


@pytest.mark.slow
def test_full_attention_over_a_long_row_is_the_last_to_be_recomputed():
    work = workload("Gemma-4-12B", 16384, four_bit=True)
    plan = plan_engine(work, replace(CARD, free=8 * GIB), None, None)
    recomputed = [index for index in plan.checkpointed_blocks if "attention" not in plan.kept[index]]
    assert len(plan.checkpointed_blocks) > work.layers
    assert 512 not in {shape.dim for index in recomputed for shape in work.spec.blocks[index].head_shapes}

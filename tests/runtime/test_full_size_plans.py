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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "gib", "four_bit", "most_share"),
    [
        ("Llama-3.1-8B", 6, False, 0.9),
        ("Gemma-4-12B", 8, False, 0.9),
        ("Gemma-4-E2B", 4, False, 0.9),
        ("Qwen3-30B-A3B", 12, True, 0.97),  # mostly adapters and their state, which need no reserve
    ],
)
def test_a_capped_plan_covers_the_peak_with_little_to_spare(shape, gib, four_bit, most_share):
    from tests.runtime.simulated_vram import simulate_step

    config = SHAPES[shape].config()
    model = meta_model(config)
    spec, sizes = describe(model), describe_model(model, 0)
    with torch.device("meta"):
        adapters = lora.trained_parameters(lora.add_adapters(model, Settings())).values()
    sizes["trained_parameters"] = sum(each.numel() for each in adapters)
    work = Workload(**sizes, spec=spec, longest=2048, step_tokens=16384, triton=True, four_bit=four_bit)
    plan = plan_engine(work, replace(CARD, free=gib * GIB), None, None)
    assert plan.bytes <= gib * GIB
    allocations = simulate_step(config, plan, FLASH, work.longest, four_bit=four_bit)
    # The rest is for the libraries' workspaces and for fragmentation.
    assert 0.7 * plan.bytes < allocations.peak < most_share * gib * GIB, allocations.where

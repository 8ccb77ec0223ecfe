"""Asks the memory planner what a model needs, from its configuration alone.

It reads no data and no weights, and leaves the GPU alone, where a run may be training.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from trainready_runtime.backends.memory import DeviceBudget, Workload
from trainready_runtime.core.devices import DTYPE_NAMES, Compute, torch_device
from trainready_runtime.core.errors import Failure, as_failure
from trainready_runtime.core.inspection import ASSUMED_LENGTH, LeastMemory, MemoryJob, Problem, Way
from trainready_runtime.core.settings import Settings
from trainready_runtime.models import hub, quantization
from trainready_runtime.train.builder import choose_backend
from trainready_runtime.train.distributed import World
from trainready_runtime.train.memory_planner import MemoryPlanner, idle_budget, with_nominal_disk
from trainready_runtime.train.model_plan import ModelPlan, plan_model
from trainready_runtime.train.setup import Hardware, workload_sizes


def least_memory(name: str, job: MemoryJob, scratch: Path) -> LeastMemory:
    """Returns the memory of the leanest plan for each way to train the model, with default settings."""
    device = torch_device(job["device"])
    budget = idle_budget(device, job["device_bytes"], job["host_bytes"], unified=job["unified_memory"])
    try:
        folder = job["models"][name]
        files = hub.find_model(folder, print) if folder else hub.find_config(name, scratch)
        model = plan_model(files, Settings(model=name), job["disabled"], None)
        ways = [way for each in _variants(model, job) for way in _ways(each, job, budget)]
    except Exception as error:  # one odd model must not cost the others their answers
        failure = as_failure(error)
        problem = Problem(message=failure.cause, hint=failure.hint)
        return {"ways": [], "available_bytes": budget.free, "problem": problem}
    ways.sort(key=lambda way: ("device", "host", "disk").index(way["placement"]))
    return {"ways": ways, "available_bytes": budget.free, "problem": None}


def _variants(model: ModelPlan, job: MemoryJob) -> list[ModelPlan]:
    """Returns the plan for LoRA, and one for QLoRA if this model and this environment allow that."""
    settings = replace(model.settings, method="qlora")
    with suppress(Failure):
        four_bit = quantization.choose_four_bit(settings, model.config, job["disabled"])
        return [model, replace(model, settings=settings, four_bit=four_bit)]
    return [model]


def _ways(model: ModelPlan, job: MemoryJob, budget: DeviceBudget) -> Iterator[Way]:
    settings, device = model.settings, torch_device(job["device"])
    backend = choose_backend(model.spec, settings, device)
    if model.four_bit and not model.can_quantize(engine=backend == "engine"):
        return
    dtype = next(dtype for dtype, name in DTYPE_NAMES.items() if name == job["precision"])
    compute = Compute(device, dtype, "fused_attention" not in job["disabled"])
    hardware = Hardware(World(device), job["unified_memory"], job["disabled"])
    work = Workload(
        **workload_sizes(model, compute, hardware, backend),
        longest=ASSUMED_LENGTH,
        step_tokens=ASSUMED_LENGTH * settings.batch_size,
        rank=settings.rank,
    )
    method: Literal["lora", "qlora"] = "qlora" if model.four_bit else "lora"

    def leanest(within: DeviceBudget) -> int:
        # With no memory at all, the planner returns its leanest plan.
        return MemoryPlanner(work, replace(within, free=0), settings, backend == "engine").plan().bytes

    yield Way(method=method, placement="device", bytes=leanest(replace(budget, link=0.0)))
    if budget.link:
        yield Way(method=method, placement="host", bytes=leanest(budget))
    if backend == "engine":
        yield Way(method=method, placement="disk", bytes=leanest(with_nominal_disk(budget)))

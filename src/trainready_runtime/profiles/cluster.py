"""Checks Ray, and verl on top of it."""

from __future__ import annotations

import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainready_runtime.core.errors import Failure
from trainready_runtime.profiles.judging import require_close


def _keep_local() -> None:
    """Keeps Ray off the network. Call it before Ray is imported."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this keeps it on loopback
    # Even without usage statistics, Ray queries cloud metadata servers unless this file is in the home.
    Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}\n", encoding="utf-8")
    os.environ["HOME"] = os.environ["USERPROFILE"] = str(Path.cwd())


def _run_as_task(task: Callable[..., Any], device: torch.device, *arguments: object) -> Any:
    """Starts a local Ray cluster, and returns the result of running `task` on it."""
    ray = import_module("ray")
    gpus = 1 if device.type in ("cuda", "xpu") else 0
    # Ray counts GPUs with the vendors' system tools, which may not be installed.
    ray.init("local", num_cpus=1, num_gpus=gpus, include_dashboard=False, object_store_memory=2**27)
    try:
        return ray.get(ray.remote(task).options(num_gpus=gpus).remote(device.type, *arguments), timeout=300)
    finally:
        ray.shutdown()


def _squares(device_type: str) -> tuple[str, int, float]:
    numbers = torch.arange(10.0, device=device_type)
    return str(numbers.device), os.getpid(), float(numbers @ numbers)


def ray(device: torch.device) -> str:
    _keep_local()
    where, process, total = _run_as_task(_squares, device)
    if total != 285 or not where.startswith(device.type) or process == os.getpid():
        raise Failure(f"a task on {where} gave {total} for 285")
    return f"a local cluster ran a task on {where}"


def _advantages(device_type: str, batch: Any) -> torch.Tensor:
    estimate = import_module("verl.trainer.ppo.core_algos").compute_grpo_outcome_advantage
    rewards = batch.to(device_type).batch["rewards"]
    found: torch.Tensor = estimate(rewards, torch.ones_like(rewards), batch.non_tensor_batch["prompt"])[0]
    return found.cpu()


def verl(device: torch.device) -> str:
    _keep_local()
    rewards = torch.tensor([[1.0, 0, 3, 4], [2, 2, 5, 0]])
    prompts = np.repeat(np.array(["a", "b"], dtype=object), 4)
    batch = import_module("verl").DataProto.from_dict({"rewards": rewards.view(8, 1)}, {"prompt": prompts})
    expected = (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)
    found = _run_as_task(_advantages, device, batch)
    return require_close(
        f"GRPO's advantage, from a Ray task on {device.type},", found, expected.view(8, 1), 1e-4
    )

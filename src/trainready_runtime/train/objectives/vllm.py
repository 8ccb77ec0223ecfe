"""Generates GRPO's completions with vLLM, in a separate process that loads the adapter from a file."""

from __future__ import annotations

import json
import os
import queue
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from trainready_runtime.backends.base import Sampling
from trainready_runtime.core.devices import Compute
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.protocol import VLLM
from trainready_runtime.train.memory_planner import MemoryPlanner, gibibytes

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values that vLLM accepts for `max_lora_rank`
_OVERHEAD = 3 * 2**30  # an estimate of vLLM's CUDA context, activations and graphs
_BLOCK = 128  # the most tokens in a page of its KV cache
TIMEOUT_SECONDS = 900.0  # the first request includes loading the model and compiling kernels
SECONDS_PER_TOKEN = 0.05  # added to the timeout
_HINT = "`--no-vllm` lets the trainer generate them itself"


@dataclass(frozen=True)
class VllmPlan:
    options: dict[str, Any]  # of `vllm.LLM`
    required: bool  # the user gave `--vllm`, so there is no fallback


def plan_vllm(
    planner: MemoryPlanner, folder: Path, compute: Compute, processes: int, notice: Callable[[str], None]
) -> tuple[VllmPlan | None, MemoryPlanner]:
    """Decides whether to use vLLM. Also returns the planner, with the memory that vLLM leaves free."""
    settings, work, budget = planner.settings, planner.work, planner.budget
    if settings.method != "grpo" or settings.vllm is False or not (settings.vllm or VLLM in os.environ):
        return None, planner
    if VLLM not in os.environ:
        cause = "no environment has a vLLM that has passed its check"
        raise Failure(cause, blame="input", hint="trainready install --with vllm")
    row_bytes = 2 * work.layers * work.keys * work.itemsize * (work.generated_length + 2 * _BLOCK)
    cache = row_bytes * max(1, min(work.generated_rows, budget.free // 4 // row_bytes))
    vllm_bytes = work.parameters * work.itemsize + cache + _OVERHEAD
    reduced = replace(planner, budget=replace(budget, free=max(budget.free - vllm_bytes, 1)))
    obstacles = {
        "it would sample from 16-bit weights, while the 4-bit ones are trained": work.four_bit,
        "it serves only a run of one process": processes > 1,
        f"it takes no rank above {_LORA_RANKS[-1]}": settings.rank > _LORA_RANKS[-1],
        f"its own {gibibytes(vllm_bytes)} do not fit beside the training": not reduced.fits(),
    }
    if why := next((why for why, present in obstacles.items() if present), None):
        if settings.vllm:
            raise Failure(f"vLLM cannot generate the completions: {why}", blame="input", hint=_HINT)
        notice(f"the trainer generates the completions, and not vLLM: {why}")
        return None, planner
    options = {
        "model": str(folder),
        "dtype": str(compute.dtype).removeprefix("torch."),
        "trust_remote_code": settings.trust_remote_code,
        "max_model_len": work.generated_length,
        "max_num_seqs": min(work.generated_rows, 256),
        "kv_cache_memory_bytes": cache,
        "enable_lora": True,
        "max_lora_rank": next(rank for rank in _LORA_RANKS if rank >= settings.rank),
        "enforce_eager": compute.device.type == "cpu",
    }
    return VllmPlan(options, bool(settings.vllm)), reduced


class Vllm(ExitStack):
    """A client of the vLLM worker. `save` writes the current adapter into a folder."""

    def __init__(self, plan: VllmPlan, save: Callable[[Path], None], notice: Callable[[str], None]) -> None:
        super().__init__()
        self.plan, self.save, self.notice, self.failed = plan, save, notice, False
        self.worker: subprocess.Popen[str] | None = None
        self.adapter = Path(self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))

    def sample(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[list[int]] | None:
        """Returns the completions, or None once vLLM has failed and the trainer has to generate them."""
        if self.failed:
            return None
        self.save(self.adapter)
        request = {
            "adapter": str(self.adapter),
            "prompts": prompts,
            "seeds": torch.randint(2**31, (len(prompts),)).tolist(),
            "sampling": {
                "temperature": sampling.temperature,
                "max_tokens": sampling.max_new_tokens,
                "stop_token_ids": sampling.end_tokens,
            },
        }
        reply = self._request(
            request, TIMEOUT_SECONDS + SECONDS_PER_TOKEN * len(prompts) * sampling.max_new_tokens
        )
        if "error" not in reply:
            return [sampling.cut(answer) for answer in reply["answers"]]
        self.failed = True
        self.close()
        if self.plan.required:
            raise Failure(f"vLLM failed: {reply['error']}", blame="machine", hint=_HINT)
        self.notice(f"vLLM failed, so the trainer generates the completions from here on: {reply['error']}")
        return None

    def _request(self, request: object, timeout: float) -> Any:
        try:
            messages = [request] if self.worker else [self.plan.options, request]
            worker = self.worker = self.worker or self._start()
        except OSError as error:
            return {"error": f"it cannot be started: {error.strerror}"}
        # In a thread, since a worker that hangs may block the write as well as the read.
        lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=_exchange, args=(worker, messages, lines), daemon=True).start()
        try:
            line = lines.get(timeout=timeout)
            if line.endswith("\n"):
                return json.loads(line)
            return {"error": f"it ended with status {worker.wait(timeout)}"}
        except (queue.Empty, subprocess.TimeoutExpired):
            return {"error": f"it gave no answer in {timeout:.0f} s, and was stopped"}

    def _start(self) -> subprocess.Popen[str]:
        launch = json.loads(os.environ[VLLM])
        env = {**os.environ, "TORCHDYNAMO_DISABLE": None, "HF_HUB_OFFLINE": "1", **launch["variables"]}
        worker = subprocess.Popen(
            launch["command"],
            env={name: value for name, value in env.items() if value is not None},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
        )
        self.callback(_stop, worker)
        return worker


def _exchange(worker: subprocess.Popen[str], messages: list[object], lines: queue.SimpleQueue[str]) -> None:
    assert worker.stdin
    assert worker.stdout
    with suppress(OSError):  # if the worker has died, its last output says why
        print(*map(json.dumps, messages), sep="\n", file=worker.stdin, flush=True)
    lines.put(worker.stdout.readline())


def _stop(worker: subprocess.Popen[str]) -> None:
    worker.kill()
    with suppress(subprocess.TimeoutExpired):  # a process stuck in the driver cannot be killed
        worker.wait(5)
    # In a thread, since closing waits for `_exchange`, which a surviving process can keep blocked.
    threading.Thread(target=_close_pipes, args=(worker,), daemon=True).start()


def _close_pipes(worker: subprocess.Popen[str]) -> None:
    assert worker.stdin
    assert worker.stdout
    with suppress(OSError):  # a request may still be unsent
        worker.stdin.close()
    worker.stdout.close()

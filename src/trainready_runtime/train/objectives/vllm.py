"""GRPO's answers from vLLM, in a process of its own. It is handed the adapter as a file, never merged."""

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
from trainready_runtime.jobs.channel import Channel
from trainready_runtime.train.memory_planner import MemoryPlanner, gibibytes

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM makes room for
_OVERHEAD = 3 * 2**30  # a guess at its context, activations and graphs
_BLOCK = 128  # tokens; no page of its cache is larger
TIMEOUT_SECONDS = 900.0  # its first answer comes after it has loaded the model and compiled kernels
SECONDS_PER_TOKEN = 0.05  # more time for a large order
_HINT = "`--no-vllm` lets the trainer draw them itself"


@dataclass(frozen=True)
class VllmPlan:
    options: dict[str, Any]  # of `vllm.LLM`
    demanded: bool


def plan_vllm(
    fitting: MemoryPlanner, folder: Path, compute: Compute, processes: int, channel: Channel
) -> tuple[VllmPlan | None, MemoryPlanner]:
    """With the room that is then left to the trainer."""
    settings, work, room = fitting.settings, fitting.work, fitting.room
    if settings.method != "grpo" or settings.vllm is False or not (settings.vllm or VLLM in os.environ):
        return None, fitting
    if VLLM not in os.environ:
        cause = "no environment holds a vLLM that has passed its check"
        raise Failure(cause, blame="input", hint="trainready install --with vllm")
    row = 2 * work.layers * work.keys * work.itemsize * (work.generated_length + 2 * _BLOCK)
    cache = row * max(1, min(work.generated_rows, room.free // 4 // row))
    share = work.parameters * work.itemsize + cache + _OVERHEAD
    beside = replace(fitting, room=replace(room, free=max(room.free - share, 1)))
    obstacles = {
        "it would draw from other weights than the 4-bit ones that train": work.four_bit,
        "it serves only a run of one process": processes > 1,
        f"it takes no rank above {_RANKS[-1]}": settings.rank > _RANKS[-1],
        f"its own {gibibytes(share)} do not fit beside the training": not beside.fits(),
    }
    if why := next((why for why, present in obstacles.items() if present), None):
        if settings.vllm:
            raise Failure(f"vLLM cannot draw the answers: {why}", blame="input", hint=_HINT)
        channel.notice(f"the trainer draws the answers, and not vLLM: {why}")
        return None, fitting
    options = {
        "model": str(folder),
        "dtype": str(compute.dtype).removeprefix("torch."),
        "trust_remote_code": settings.trust_remote_code,
        "max_model_len": work.generated_length,
        "max_num_seqs": min(work.generated_rows, 256),
        "kv_cache_memory_bytes": cache,
        "enable_lora": True,
        "max_lora_rank": next(rank for rank in _RANKS if rank >= settings.rank),
        "enforce_eager": compute.device.type == "cpu",
    }
    return VllmPlan(options, bool(settings.vllm)), beside


class Vllm(ExitStack):
    """`save` writes the adapter, as it is now, into a folder."""

    def __init__(self, plan: VllmPlan, save: Callable[[Path], None], notice: Callable[[str], None]) -> None:
        super().__init__()
        self.plan, self.save, self.notice, self.failed = plan, save, notice, False
        self.worker: subprocess.Popen[str] | None = None
        self.adapter = Path(self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))

    def draw(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[list[int]] | None:
        """None once vLLM has failed, where it was not asked for by name."""
        if self.failed:
            return None
        self.save(self.adapter)
        order = {
            "adapter": str(self.adapter),
            "prompts": prompts,
            "seeds": torch.randint(2**31, (len(prompts),)).tolist(),
            "sampling": {
                "temperature": sampling.temperature,
                "max_tokens": sampling.max_new_tokens,
                "stop_token_ids": sampling.end_tokens,
            },
        }
        reply = self._ask(order, TIMEOUT_SECONDS + SECONDS_PER_TOKEN * len(prompts) * sampling.max_new_tokens)
        if "error" not in reply:
            return [sampling.cut(answer) for answer in reply["answers"]]
        self.failed = True
        self.close()
        if self.plan.demanded:
            raise Failure(f"vLLM failed: {reply['error']}", blame="machine", hint=_HINT)
        self.notice(f"vLLM failed, so the trainer draws the answers from here on: {reply['error']}")
        return None

    def _ask(self, order: object, timeout: float) -> Any:
        try:
            messages = [order] if self.worker else [self.plan.options, order]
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
        place = json.loads(os.environ[VLLM])
        env = {**os.environ, "TORCHDYNAMO_DISABLE": None, "HF_HUB_OFFLINE": "1", **place["variables"]}
        worker = subprocess.Popen(
            place["command"],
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
    with suppress(OSError):  # if it is dead, its last words say more
        print(*map(json.dumps, messages), sep="\n", file=worker.stdin, flush=True)
    lines.put(worker.stdout.readline())


def _stop(worker: subprocess.Popen[str]) -> None:
    worker.kill()
    with suppress(subprocess.TimeoutExpired):  # inside a wedged driver even a kill has no effect
        worker.wait(5)

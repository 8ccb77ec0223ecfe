"""Draws answers for a trainer, in the environment that holds vLLM. Each way, a message is a line of JSON."""

from __future__ import annotations

import json
import os
import queue
import threading
import traceback
from importlib import import_module
from typing import Any

from trainready_runtime.core.errors import describe

_LEAST_FREE = 0.05  # of the GPU. Once the cache's size is given, vLLM only checks that so much is free


def open_engine(**options: Any) -> Any:
    """In this process, so that no engine outlives it. Prompts and answers are tokens."""
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # it would need nvcc
    return import_module("vllm").LLM(
        skip_tokenizer_init=True, generation_config="vllm", gpu_memory_utilization=_LEAST_FREE, **options
    )


def _draw(engine: Any, order: dict[str, Any], number: int) -> list[list[int]]:
    """The number is new each time: vLLM keeps an adapter, and the prompts that it has read, by it."""
    adapter = import_module("vllm.lora.request").LoRARequest(f"step-{number}", number, order["adapter"])
    sampling = import_module("vllm").SamplingParams
    results = engine.generate(
        [{"prompt_token_ids": prompt} for prompt in order["prompts"]],
        [
            sampling(seed=seed, ignore_eos=True, detokenize=False, **order["sampling"])
            for seed in order["seeds"]
        ],
        lora_request=adapter,
        use_tqdm=False,
    )
    return [list(result.outputs[0].token_ids) for result in results]


def _listen(orders: queue.SimpleQueue[str]) -> None:
    with open(os.dup(0), encoding="utf-8") as lines:  # noqa: PTH123 (sys.stdin's lock would hang a fork)
        for line in lines:
            orders.put(line)
    os._exit(0)  # the trainer is gone, and the GPU's memory must go back even in the middle of a draw


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    orders: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[orders], daemon=True).start()
    try:
        engine = open_engine(**json.loads(orders.get()))
        for number, line in enumerate(iter(orders.get, None), 1):
            print(json.dumps({"answers": _draw(engine, json.loads(line), number)}), file=replies)
    except Exception as error:
        traceback.print_exc()
        print(json.dumps({"error": describe(error)}), file=replies)
        os._exit(1)


if __name__ == "__main__":
    main()

"""Generates completions for a trainer, in vLLM's environment. Requests and replies are JSON lines."""

from __future__ import annotations

import json
import os
import queue
import threading
import traceback
from importlib import import_module
from typing import Any

from trainready_runtime.core.errors import describe

_MIN_FREE_VRAM = 0.05  # given a KV cache size, vLLM only checks that this fraction is free


def open_engine(**options: Any) -> Any:
    """Starts vLLM in this process, so that no engine outlives it. Prompts and completions are token IDs."""
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # it would need nvcc
    return import_module("vllm").LLM(
        skip_tokenizer_init=True, generation_config="vllm", gpu_memory_utilization=_MIN_FREE_VRAM, **options
    )


def _generate(engine: Any, request: dict[str, Any], number: int) -> list[list[int]]:
    """Returns a completion for each of the request's prompts, from the request's adapter.

    `number` must be new each time, since vLLM caches the adapter and the prompts' prefixes under it.
    """
    adapter = import_module("vllm.lora.request").LoRARequest(f"step-{number}", number, request["adapter"])
    sampling = import_module("vllm").SamplingParams
    results = engine.generate(
        [{"prompt_token_ids": prompt} for prompt in request["prompts"]],
        [
            sampling(seed=seed, ignore_eos=True, detokenize=False, **request["sampling"])
            for seed in request["seeds"]
        ],
        lora_request=adapter,
        use_tqdm=False,
    )
    return [list(result.outputs[0].token_ids) for result in results]


def _listen(requests: queue.SimpleQueue[str]) -> None:
    """Queues each line of stdin, and exits the process when stdin closes."""
    with open(os.dup(0), encoding="utf-8") as lines:  # noqa: PTH123 (sys.stdin's lock would hang a fork)
        for line in lines:
            requests.put(line)
    os._exit(0)  # the trainer is gone, so free the VRAM at once, even while generating


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()
    try:
        engine = open_engine(**json.loads(requests.get()))
        for number, line in enumerate(iter(requests.get, None), 1):
            print(json.dumps({"answers": _generate(engine, json.loads(line), number)}), file=replies)
    except Exception as error:
        traceback.print_exc()
        print(json.dumps({"error": describe(error)}), file=replies)
        os._exit(1)


if __name__ == "__main__":
    main()

"""What training.py times: the shapes, the data and the contenders of each table."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

GIB = 2**30
AT_PEERS_PEAK = {"max_memory": "peer"}  # limits VRAM to the peak that the table's first contender reached

Json = dict[str, Any]
Entry = tuple[str, Json]
"""A kind of contender that peers.py knows, and its options."""


@dataclass(frozen=True, kw_only=True)
class Table:
    """Contenders that train the same model on the same tokens. The others are compared with the first."""

    shape: str
    data: str = "text"
    rows: int = 8
    tokens: int = 2048  # in each row
    steps: int = 6
    uncached: bool = False  # the timed steps find none of the model's files in the page cache
    settings: Json = field(default_factory=dict)
    contenders: dict[str, Entry]


def against_unsloth(micro_batch: int) -> dict[str, Entry]:
    return {
        "Unsloth": ("unsloth", {"micro_batch": micro_batch}),
        "ours, at its peak": ("ours", AT_PEERS_PEAK),
    }


def with_cap(gib: int, micro_batch: int = 2) -> dict[str, Entry]:
    """Returns Unsloth, and ours within `gib` of VRAM. That run offloads most, and so starts slowest."""
    return {
        "Unsloth": ("unsloth", {"micro_batch": micro_batch}),
        f"ours, in {gib} GiB": ("ours", {"max_memory": gib * GIB}),
    }


DEFAULT: dict[str, Entry] = {"ours": ("ours", {})}
IN_TRL: dict[str, Entry] = {
    "ours": ("ours", {}),
    "SFTTrainer + accelerate": ("accelerate", {"micro_batch": 2}),
}
MODEL_GIB = {  # on disk, rounded up
    "Llama-3.1-8B": 15,
    "Llama-3.2-1B": 3,
    "SmolLM2-135M": 1,
    "Qwen3.5-2B": 4,
    "Qwen3.5-9B": 17,
    "Qwen3.5-9B-vision": 18,
    "Qwen3.5-27B": 51,
    "Gemma-4-E2B": 9,
    "Gemma-4-12B": 23,
    "Qwen3-30B-A3B-12-layers": 16,
    "Qwen3-30B-A3B": 57,
}
LARGE, SMALL = "Llama-3.1-8B", "Llama-3.2-1B"
TABLES = {
    "default": Table(
        shape=LARGE,
        contenders={
            "Unsloth": ("unsloth", {"micro_batch": 2}),
            "ours": ("ours", {}),
            "ours, at its peak": ("ours", AT_PEERS_PEAK),
            "ours, in 6 GiB": ("ours", {"max_memory": 6 * GIB}),
            "ours, in FP8": ("ours", {"fp8": True}),
            "Unsloth, no checkpointing": ("unsloth", {"micro_batch": 2, "checkpointing": False}),
            "Liger-Kernel": ("liger", {"micro_batch": 2, "checkpointing": True}),
            "transformers + PEFT": ("peft", {"micro_batch": 2, "checkpointing": True}),
            "the limit": ("limit", {}),
        },
    ),
    "qlora": Table(
        shape=LARGE,
        settings={"method": "qlora"},
        contenders=against_unsloth(2) | {"ours, in 3 GiB": ("ours", {"max_memory": 3 * GIB})},
    ),
    "1b": Table(shape=SMALL, contenders=against_unsloth(2) | DEFAULT),
    "32k": Table(shape=LARGE, rows=1, tokens=32768, steps=4, contenders=against_unsloth(1)),
    "mixed": Table(shape=LARGE, data="chat", rows=32, tokens=512, steps=5, contenders=against_unsloth(4)),
    "grpo": Table(
        shape=SMALL,
        data="prompts",
        tokens=128,
        steps=4,
        settings={"method": "grpo", "max_new_tokens": 128},
        contenders={"TRL": ("trl", {}), "ours, at its peak": ("ours", AT_PEERS_PEAK), "ours": ("ours", {})},
    ),
    "qwen3.5": Table(shape="Qwen3.5-9B", contenders=with_cap(6) | DEFAULT | against_unsloth(2)),
    "qwen3.5-2b": Table(shape="Qwen3.5-2B", contenders=with_cap(3)),
    "trl": Table(shape=LARGE, contenders=IN_TRL),
    "trl-qwen3.5": Table(shape="Qwen3.5-9B", contenders=IN_TRL),
    "gemma4": Table(shape="Gemma-4-12B", contenders=with_cap(8) | DEFAULT | against_unsloth(2)),
    "gemma4-16k": Table(
        shape="Gemma-4-12B",
        rows=1,
        tokens=16384,
        steps=4,
        settings={"method": "qlora"},
        contenders=with_cap(8, micro_batch=1),
    ),
    "gemma4-e2b": Table(shape="Gemma-4-E2B", contenders=with_cap(4)),
    "moe": Table(shape="Qwen3-30B-A3B-12-layers", contenders=against_unsloth(2) | DEFAULT),
    "27b": Table(
        shape="Qwen3.5-27B",
        steps=3,
        uncached=True,
        contenders={
            "ours, in 12 and 24 GiB": ("ours", {"max_memory": 12 * GIB, "max_host_memory": 24 * GIB})
        },
    ),
    "30b": Table(
        shape="Qwen3-30B-A3B",
        steps=4,
        settings={"method": "qlora"},
        contenders={
            "ours, in 12 and 32 GiB": ("ours", {"max_memory": 12 * GIB, "max_host_memory": 32 * GIB})
        },
    ),
    "images": Table(
        shape="Qwen3.5-9B-vision",
        data="images",
        contenders={
            "Unsloth": ("unsloth-images", {"micro_batch": 2}),
            "ours, at its peak": ("ours", AT_PEERS_PEAK),
            "ours": ("ours", {}),
        },
    ),
    "cpu": Table(
        shape="SmolLM2-135M",
        data="chat",
        tokens=96,
        steps=8,
        contenders={
            "transformers + PEFT": ("peft", {"micro_batch": 8, "checkpointing": False}),
            "the same, 2 rows at a time": ("peft", {"micro_batch": 2, "checkpointing": False}),
            "the same, 1 row at a time": ("peft", {"micro_batch": 1, "checkpointing": False}),
            "ours": ("ours", {}),
        },
    ),
}

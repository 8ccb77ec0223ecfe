"""The options of `train`, stated once: each is a flag, a key of `--config` and a field of `run.json`.

Both worlds import this, so: standard library only. A default of None is chosen from the model, the data and
the machine.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

Method = Literal["lora", "qlora", "full", "dpo", "grpo"]
Shape = Literal["messages", "alpaca", "completion", "text"]
Sources = str | tuple[str, ...]  # one source is a string, also in `run.json`

WHAT, DATA, ADAPTER, UPDATES, MEMORY, RECORDS, MACHINES, REWARDS = (
    "what to train", "data", "adapter", "updates", "memory and precision", "records", "many GPUs",
    "dpo and grpo",
)  # fmt: skip


@dataclass(frozen=True)
class Option:
    group: str
    help: str
    metavar: str | None = None
    least: float | None = None
    most: float | None = None
    fixed: bool = False  # a resumed run cannot change it
    local: bool = False  # the machines of one run may differ in it


def option(default: object, group: str, text: str, metavar: str | None = None, **more: Any) -> Any:
    return field(default=default, metadata={"option": Option(group, text, metavar, **more)})


def each_source(sources: Sources | None) -> tuple[str, ...]:
    if isinstance(sources, tuple):
        return sources
    return (sources,) if sources else ()


# fmt: off
@dataclass(frozen=True)
class Settings:
    model: str = option("", WHAT, "a Hub name or a folder", "NAME", fixed=True, local=True)
    data: Sources = option("", WHAT, "a JSON, JSONL, CSV, TSV, Excel, Parquet or text file, a folder, or a Hub dataset", "FILE", local=True)
    output: str = option("", WHAT, "the folder for the result, its checkpoints and its metrics", "DIR", local=True)
    method: Method = option("lora", WHAT, "dpo and grpo train a LoRA adapter too", fixed=True)
    trust_remote_code: bool = option(False, WHAT, "run the code that comes with the model", local=True)
    seed: int = option(0, WHAT, "for the adapter's start and the data's order", "N", least=0, most=2**32 - 1, fixed=True)

    shape: Shape | None = option(None, DATA, "how to read a row; by default, by its columns", fixed=True)
    columns: tuple[str, ...] = option((), DATA, "such as prompt=question,completion=answer; ignore=NAME leaves a column out", "ROLE=NAME", fixed=True)
    split: str | None = option(None, DATA, "of a dataset, or a slice such as train[:1000]; by default train", "NAME", fixed=True)
    subset: str | None = option(None, DATA, "of a dataset, or one sheet of a workbook", "NAME", fixed=True)
    encoding: str | None = option(None, DATA, "of the data's text files, such as cp1252; by default UTF-8", "NAME", local=True)
    chat_template: str | None = option(None, DATA, "a Jinja file to use in place of the model's", "FILE", local=True)
    template_option: tuple[str, ...] = option((), DATA, "a variable for the chat template, such as enable_thinking=false", "NAME=VALUE", fixed=True)
    max_length: int | None = option(None, DATA, "cut examples after so many tokens", "N", least=2, most=2**24, fixed=True)
    skip_bad_rows: bool = option(False, DATA, "count and leave out the rows that cannot be read")
    validation: float = option(0.0, DATA, "hold out this share of the rows, as 0.1 or 10%, or from 1 up, this many", "SHARE", least=0, most=10**9, fixed=True)
    validation_data: Sources | None = option(None, DATA, "validate on this file", "FILE", local=True)

    rank: int = option(16, ADAPTER, "of each adapter", "N", least=1, most=4096, fixed=True)
    alpha: float | None = option(None, ADAPTER, "by default twice the rank", "N", least=1e-6, most=10**6, fixed=True)
    targets: tuple[str, ...] = option((), ADAPTER, "such as q_proj,v_proj; by default every linear layer", "NAME", fixed=True)
    rslora: bool = option(False, ADAPTER, "scale by alpha over the root of the rank", fixed=True)
    dropout: float = option(0.0, ADAPTER, "on the adapters' inputs", "SHARE", least=0, most=0.99, fixed=True)

    epochs: float | None = option(None, UPDATES, "passes over the data", "N", least=1e-6, most=10**6)
    max_steps: int | None = option(None, UPDATES, "train for this many steps", "N", least=1, most=10**9)
    batch_size: int = option(8, UPDATES, "rows in a step, over all GPUs", "N", least=1, most=10**6, fixed=True)
    learning_rate: float | None = option(None, UPDATES, "at its peak", "RATE", least=0, most=1e30)
    schedule: Literal["cosine", "linear", "constant"] = option("cosine", UPDATES, "of the learning rate")
    warmup: float = option(0.05, UPDATES, "this share of the steps, or from 1 up, this many", "SHARE", least=0, most=10**9)
    optimizer: Literal["adamw", "adamw-8bit"] = option("adamw", UPDATES, "8 bits hold its state in a quarter of the memory", fixed=True)
    weight_decay: float = option(0.0, UPDATES, "AdamW's", "RATE", least=0, most=1)
    max_grad_norm: float = option(1.0, UPDATES, "clip the gradient to this norm; 0 does not", "NORM", least=0, most=1e30)

    precision: Literal["bf16", "fp16", "fp32"] | None = option(None, MEMORY, "by default the one that was verified")
    four_bit: bool = option(False, MEMORY, "hold the frozen weights in NF4, as qlora does, for dpo or grpo", fixed=True)
    fp8: bool = option(False, MEMORY, "multiply in FP8, where the GPU can: faster, and less exact")
    max_memory: int | None = option(None, MEMORY, "a cap for each GPU, such as 6GiB", "SIZE", least=2**20, most=2**50, local=True)
    micro_batch_tokens: int | None = option(None, MEMORY, "the most tokens to compute at a time", "N", least=1, most=2**24, local=True)
    recompute: bool | None = option(None, MEMORY, "save memory by computing each layer twice", local=True)

    save_every: int | None = option(None, RECORDS, "steps between checkpoints; by default five minutes", "N", least=1, most=10**9)
    validate_every: int | None = option(None, RECORDS, "steps between validations; by default a tenth of the run", "N", least=1, most=10**9)
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = option((), RECORDS, "also send the metrics there", local=True)

    processes: int | None = option(None, MACHINES, "on this machine; by default one for each GPU", "N", least=1, most=1024, local=True)
    parallel: Literal["ddp", "fsdp"] | None = option(None, MACHINES, "by default fsdp only where one GPU cannot hold the model")
    nodes: int = option(1, MACHINES, "how many machines run this command", "N", least=1, most=4096)
    node_rank: int = option(0, MACHINES, "this machine's number; 0 writes the output", "N", least=0, most=4095, local=True)
    rendezvous: str | None = option(None, MACHINES, "where machine 0 listens", "HOST:PORT", local=True)

    reward: tuple[str, ...] = option((), REWARDS, "for grpo: a built-in name, FILE.py or FILE.py:FUNCTION", "NAME")
    generations: int = option(8, REWARDS, "answers that grpo draws for each prompt", "N", least=2, most=1024, fixed=True)
    max_new_tokens: int = option(256, REWARDS, "the longest answer that grpo draws", "N", least=1, most=2**20)
    temperature: float = option(1.0, REWARDS, "at which grpo draws", "T", least=0.01, most=100)
    vllm: bool | None = option(None, REWARDS, "draw through vLLM; by default where it is installed and fits", local=True)
    beta: float | None = option(None, REWARDS, "the pull to the base model; by default 0.1 for dpo, 0 for grpo", "N", least=0, most=100)
    # fmt: on

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Settings:
        plain: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}
        return cls(**plain)

"""Defines the options of `train`. Each is a flag, a key of `--config` and a field of `run.json`.

The manager and the runtime both import this module, so it uses only the standard library. A default of None
means that the value is chosen from the model, the data and the machine.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

Method = Literal["lora", "qlora", "full", "dpo", "kto", "orpo", "grpo"]
Shape = Literal["messages", "alpaca", "completion", "text"]
Sources = str | tuple[str, ...]  # one source is a string, also in `run.json`

SFT_METHODS = ("lora", "qlora", "full")
PAIR_METHODS = ("dpo", "orpo")  # a row has a chosen and a rejected answer

# The groups in which the help and studio's form show the options.
BASICS = "what to train"
DATA = "data"
ADAPTER = "LoRA adapter"
OPTIMIZATION = "optimization"
MEMORY = "memory and precision"
LOGGING = "checkpoints and logging"
DISTRIBUTED = "multi-GPU"
RL = "DPO, KTO, ORPO and GRPO"


@dataclass(frozen=True)
class Option:
    """How a setting is shown and validated. `least` and `most` are inclusive limits."""

    group: str
    help: str
    metavar: str | None = None
    least: float | None = None
    most: float | None = None
    fixed: bool = False  # a resumed run cannot change it
    local: bool = False  # the machines of one run may differ in it


def option(default: object, group: str, text: str, metavar: str | None = None, **more: Any) -> Any:
    """Returns a dataclass field that carries an `Option`."""
    return field(default=default, metadata={"option": Option(group, text, metavar, **more)})


def each_source(sources: Sources | None) -> tuple[str, ...]:
    if isinstance(sources, tuple):
        return sources
    return (sources,) if sources else ()


# fmt: off
@dataclass(frozen=True)
class Settings:
    model: str = option("", BASICS, "A Hub name or a folder; or an earlier run or a LoRA adapter to go on from.", "NAME", fixed=True, local=True)
    data: Sources = option("", BASICS, "The training data: a JSON, JSONL, CSV, TSV, Excel, Parquet or text file, a folder, or a Hub dataset.", "FILE", local=True)
    output: str = option("", BASICS, "The folder for the result, the checkpoints and the metrics.", "DIR", local=True)
    method: Method = option("lora", BASICS, "The training method. All but full train a LoRA adapter.", fixed=True)
    from_adapter: str | None = option(None, BASICS, "The adapter to go on from, where `--model` has to name its base model.", "DIR", fixed=True, local=True)
    trust_remote_code: bool = option(False, BASICS, "Run the code that comes with the model.", local=True)
    seed: int = option(0, BASICS, "The seed for the adapter's initialization and the data order.", "N", least=0, most=2**32 - 1, fixed=True)

    data_weights: tuple[float, ...] = option((), DATA, "Each `--data` source's share of the examples, such as 3,1. Default: in proportion to their sizes.", "N", least=1e-6, most=10**9, fixed=True)
    shape: Shape | None = option(None, DATA, "The format of a row. Default: detected from the columns.", fixed=True)
    columns: tuple[str, ...] = option((), DATA, "Map columns to roles, such as prompt=question,completion=answer,image=photo. ignore=NAME drops a column.", "ROLE=NAME", fixed=True)
    split: str | None = option(None, DATA, "The dataset's split, or a slice such as train[:1000]. Default: train.", "NAME", fixed=True)
    subset: str | None = option(None, DATA, "The dataset's subset, or one sheet of a workbook.", "NAME", fixed=True)
    encoding: str | None = option(None, DATA, "The encoding of text files, such as cp1252. Default: UTF-8.", "NAME", local=True)
    chat_template: str | None = option(None, DATA, "A Jinja file to use instead of the model's chat template.", "FILE", local=True)
    template_option: tuple[str, ...] = option((), DATA, "A variable for the chat template, such as enable_thinking=false.", "NAME=VALUE", fixed=True)
    add_tokens: tuple[str, ...] = option((), DATA, "New tokens for the vocabulary, such as '<sql>,</sql>'. Their embeddings are trained.", "TEXT", fixed=True)
    max_length: int | None = option(None, DATA, "The maximum sequence length in tokens. Longer examples are truncated.", "N", least=2, most=2**24, fixed=True)
    image_size: int | None = option(None, DATA, "The longest side of an image in pixels. Larger images are scaled down. Default: 1024, or less to fit the memory.", "N", least=16, most=16384, fixed=True)
    fetch_images: bool = option(False, DATA, "Download the images that the data names by URL.")
    skip_bad_rows: bool = option(False, DATA, "Skip and count the rows that cannot be read, instead of failing.")
    validation: float = option(0.0, DATA, "Hold out rows for validation: a fraction such as 0.1 or 10%, or a number of rows.", "FRACTION", least=0, most=10**9, fixed=True)
    validation_data: Sources | None = option(None, DATA, "A separate validation set.", "FILE", local=True)

    rank: int = option(16, ADAPTER, "The LoRA rank.", "N", least=1, most=4096, fixed=True)
    alpha: float | None = option(None, ADAPTER, "The LoRA alpha. Default: twice the rank.", "N", least=1e-6, most=10**6, fixed=True)
    targets: tuple[str, ...] = option((), ADAPTER, "The target modules, such as q_proj,v_proj. Default: every linear layer.", "NAME", fixed=True)
    rslora: bool = option(False, ADAPTER, "Use rank-stabilized LoRA, which scales by alpha / sqrt(rank).", fixed=True)
    dropout: float = option(0.0, ADAPTER, "The LoRA dropout.", "FRACTION", least=0, most=0.99, fixed=True)
    train_vision: bool = option(False, ADAPTER, "Also train the vision tower and the projector. Default: they stay frozen.", fixed=True)

    epochs: float | None = option(None, OPTIMIZATION, "The number of epochs. Default: chosen from the size of the data.", "N", least=1e-6, most=10**6)
    max_steps: int | None = option(None, OPTIMIZATION, "Train for this many optimizer steps.", "N", least=1, most=10**9)
    batch_size: int = option(8, OPTIMIZATION, "Rows per optimizer step, over all GPUs. Gradient accumulation is automatic.", "N", least=1, most=10**6, fixed=True)
    learning_rate: float | None = option(None, OPTIMIZATION, "The peak learning rate. Default: chosen for the method.", "RATE", least=0, most=1e30)
    schedule: Literal["cosine", "linear", "constant"] = option("cosine", OPTIMIZATION, "The learning rate schedule.")
    warmup: float = option(0.05, OPTIMIZATION, "The warmup: a fraction of the steps, or a number of steps.", "FRACTION", least=0, most=10**9)
    optimizer: Literal["adamw", "adamw-8bit"] = option("adamw", OPTIMIZATION, "The optimizer. adamw-8bit needs a quarter of the memory for its state.", fixed=True)
    weight_decay: float = option(0.0, OPTIMIZATION, "AdamW's weight decay.", "RATE", least=0, most=1)
    max_grad_norm: float = option(1.0, OPTIMIZATION, "Clip gradients to this norm. 0 disables clipping.", "NORM", least=0, most=1e30)

    precision: Literal["bf16", "fp16", "fp32"] | None = option(None, MEMORY, "The compute precision. Default: the one that passed verification.")
    four_bit: bool = option(False, MEMORY, "With dpo, kto, orpo or grpo: quantize the frozen weights to NF4, as qlora does.", fixed=True)
    fp8: bool = option(False, MEMORY, "Run matmuls in FP8 on GPUs that support it: faster, and less precise.")
    max_memory: int | None = option(None, MEMORY, "A VRAM limit for each GPU, or on a CPU a RAM limit, such as 6GiB. Activations and weights are offloaded as needed.", "SIZE", least=2**20, most=2**50, local=True)
    max_host_memory: int | None = option(None, MEMORY, "A RAM limit for each process, such as 24GiB. Weights that fit nowhere else are read from disk. Default: offload to half of the free RAM.", "SIZE", least=2**20, most=2**50, local=True)
    micro_batch_tokens: int | None = option(None, MEMORY, "The maximum tokens in one micro-batch of gradient accumulation, but at least one row. Default: what fits.", "N", least=1, most=2**24, local=True)
    recompute: bool | None = option(None, MEMORY, "Force gradient checkpointing on or off. Default: only as much as is needed to fit.", local=True)

    save_every: int | None = option(None, LOGGING, "Steps between checkpoints. Default: every five minutes.", "N", least=1, most=10**9)
    validate_every: int | None = option(None, LOGGING, "Steps between validations. Default: a tenth of the run.", "N", least=1, most=10**9)
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = option((), LOGGING, "Also log the metrics there.", local=True)

    processes: int | None = option(None, DISTRIBUTED, "The number of processes on this machine. Default: one for each GPU.", "N", least=1, most=1024, local=True)
    parallel: Literal["ddp", "fsdp"] | None = option(None, DISTRIBUTED, "The kind of data parallelism. Default: fsdp only if the model does not fit on one GPU.")
    nodes: int = option(1, DISTRIBUTED, "The number of machines that run this command.", "N", least=1, most=4096)
    node_rank: int = option(0, DISTRIBUTED, "This machine's rank. Machine 0 writes the output.", "N", least=0, most=4095, local=True)
    rendezvous: str | None = option(None, DISTRIBUTED, "The address on which machine 0 listens.", "HOST:PORT", local=True)

    reward: tuple[str, ...] = option((), RL, "For grpo: a built-in reward's name, FILE.py or FILE.py:FUNCTION.", "NAME")
    generations: int = option(8, RL, "For grpo: the completions to sample for each prompt.", "N", least=2, most=1024, fixed=True)
    max_new_tokens: int = option(256, RL, "For grpo: the maximum length of a completion.", "N", least=1, most=2**20)
    temperature: float = option(1.0, RL, "For grpo: the sampling temperature.", "T", least=0.01, most=100)
    vllm: bool | None = option(None, RL, "For grpo: sample with vLLM. Default: if it is installed and fits.", local=True)
    beta: float | None = option(None, RL, "The strength of the KL penalty against the model that the run starts from; for orpo, the weight of the odds ratio term. Default: 0.1, or 0 for grpo.", "N", least=0, most=100)
    undesirable_weight: float | None = option(None, RL, "For kto: the weight of an undesirable row, relative to a desirable one. Default: what balances the two labels.", "N", least=1e-6, most=10**6, fixed=True)
    # fmt: on

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Settings:
        plain: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}
        return cls(**plain)

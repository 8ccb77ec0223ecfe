"""What the manager and the runtime say to each other. Both import this, so: standard library only.

The manager starts `python -I -m trainready_runtime verify` and writes one `VerifyJob` to its stdin as JSON,
or `... train FILE` with a `TrainJob` in that file, since torchrun's workers have no stdin.
`... export` reads one `ExportStep` a line, and meets each with an `Answer`, until its stdin ends.
The runtime answers on descriptor 1 with one event a line: `{"format": 1, "event": NAME, ...}`.
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict

VLLM = "TRAINREADY_VLLM"  # a variable that holds, as JSON, the `command` of vLLM's worker and its `variables`
FORMAT = 1
PYTHON_FLAGS = ("-I", "-X", "utf8")
MERGED_HINT = "`--format merged` writes it as safetensors, for transformers or vLLM"

Device = Literal["cpu", "cuda", "rocm", "xpu", "mps"]
Feature = Literal["triton", "fused_attention", "bf16", "four_bit"]
"""A part that has a fallback, so that an environment can do without it."""
Status = Literal["passed", "failed", "skipped"]


class _VerifyExtras(TypedDict, total=False):
    specimen: str | None  # a folder for the trained built-in model: `smoke.gguf`, and last `smoke.json`


class VerifyJob(_VerifyExtras):
    format: int
    device: Device
    archs: list[str]  # of the planned GPUs, as `gfx1100` or `sm_90`; empty where they are not known
    model: str | None  # a Hub name or a folder; None for the built-in tiny model
    disabled: dict[Feature, str]  # parts not to try, each with the reason
    bench: bool  # also time training, once all has passed


class TrainJob(TypedDict):
    format: int
    device: Device
    unified_memory: bool
    disabled: dict[Feature, str]  # what verification switched off
    settings: dict[str, Any]  # the fields of `Settings`, with absolute paths
    dry_run: bool  # ends after `Planned`, and leaves the output folder alone
    resume: bool  # from the newest checkpoint, or from the start where there is none
    attempt: str  # the output folder is this run's once its `run.json` holds the same
    scratch: str  # a folder on disk for the tokenised data; the manager removes it
    stop_file: str  # once it exists, the run writes a checkpoint after this step and ends


class ExportStep(TypedDict):
    format: int
    step: str  # a method of `export.steps.Exporter`
    arguments: dict[str, Any]


class ExportSource(TypedDict):
    model: str  # a Hub name or a folder with whole weights
    revision: str | None
    adapter: str | None  # a folder
    origin: str | None  # the model that a full run started from, whose `revision` that then is
    tokenizer: str | None  # a folder, where it is not the model's or the origin's
    chat: bool  # the run applied a chat template, and has not saved it: `template`, or else the usual one
    template: str | None
    trust_remote_code: bool


class Reply(TypedDict):
    """What an export made of a prompt."""

    tokens: list[int]  # the prompt and the greedy answer
    best: dict[str, list[tuple[int, float]]]  # by how many tokens were read: the likeliest next, with logits


class Comparison(TypedDict):
    """Deviations are root mean squares, in units of the spread of the trained model's logits."""

    positions: int
    same_tokens: int
    worst_miss: float  # how far below the trained model's own choice it ranks one of the export's
    deviation: float
    base_deviation: float | None  # from the model without the adapter
    adapter_effect: float | None  # between those two models


class Alive(TypedDict):
    """Sent every second. It is no sign of progress: a failed write tells the runtime it is orphaned."""

    event: Literal["alive"]


class Progress(TypedDict):
    """Work that moves on within one check, such as a model's download."""

    event: Literal["progress"]
    message: str


class Facts(TypedDict):
    """Fields of the evidence record, sent as soon as they are known. A later value replaces an earlier."""

    event: Literal["facts"]
    facts: dict[str, object]


class CheckStarted(TypedDict):
    """Sent before each check, so that a crash or a hang can be laid at its door."""

    event: Literal["check_started"]
    name: str
    feature: Feature | None


class CheckFinished(TypedDict):
    event: Literal["check_finished"]
    name: str
    status: Status
    error: float | None  # the measured deviation; None where there is none, or it is not finite
    tolerance: float | None
    detail: str  # why it failed or was skipped, as a phrase that names the cause


class SwitchedOff(TypedDict):
    """A part does not work here, and the run goes on with its fallback."""

    event: Literal["switched_off"]
    feature: Feature
    reason: str


class Step(TypedDict):
    event: Literal["step"]
    step: int
    loss: float | None  # None where it is not finite
    tokens: int
    tokens_per_second: float
    peak_memory_bytes: int


class Notice(TypedDict):
    """What the user must hear, such as rows that were cut, or a retry after running out of memory."""

    event: Literal["notice"]
    message: str


class Sample(TypedDict):
    where: str  # such as `data.jsonl, line 3`
    label: str  # `chosen` or `rejected` in a pair, else empty
    tokens: int
    trained_tokens: int
    pieces: list[tuple[str, bool]]  # the text as the model sees it, and whether each piece is trained


class DataReport(TypedDict):
    shape: str  # how the rows were read, such as `alpaca`
    template: str  # `the model's`, `built-in`, `none` or a file's name
    rows: int  # read, without the empty ones
    examples: int  # to train and validate on
    tokens: int
    trained_tokens: int
    longest: int
    truncated: int
    nothing_to_learn: int
    bad_rows: int
    fingerprint: str  # of the tokens and their masks


class RunPlan(TypedDict):
    model_revision: str | None
    model_fingerprint: str | None  # of a local model's weights
    model_type: str
    path: Literal["fast", "generic"]
    path_reason: str  # a phrase that says what computes, and for `generic` why
    device_name: str
    precision: str
    four_bit: bool
    parameters: int
    trained_parameters: int
    quantized_parameters: int  # held in 4 bits
    model_class: str  # the class of transformers that loads the result
    dequantized_from: str | None  # the checkpoint's format, where it is unpacked to 16 bits to train
    trained_modules: list[str]  # with adapters, by their names within a layer; empty for `full`
    frozen_modules: list[str]  # vision and audio towers, and the routers beside adapted experts
    trained_token_rows: list[str]  # tokens that the model never learnt, whose embedding and head rows train
    data: DataReport
    validation_examples: int
    max_length: int
    steps: int
    epochs: float
    learning_rate: float
    processes: int  # on all machines
    parallel: Literal["ddp", "fsdp"] | None
    micro_batch_tokens: int
    memory_strategy: str  # a phrase
    memory: dict[str, int]  # the bytes expected on each device, by what takes them
    free_memory_bytes: int


class Planned(TypedDict):
    """Sent once, before the weights are loaded."""

    event: Literal["planned"]
    plan: RunPlan
    samples: list[Sample]


class Training(TypedDict):
    """From here on the stop file is heeded."""

    event: Literal["training"]
    after_step: int  # 0, or the checkpoint's


class Claiming(TypedDict):
    """A step has succeeded, so an earlier run may give way. The runtime waits for its `attempt`."""

    event: Literal["claiming"]


class SetBack(TypedDict):
    """The run has diverged, which may have cost its newest checkpoint. A failure follows."""

    event: Literal["set_back"]
    saved_step: int  # of the checkpoint that is left, or 0
    cure: list[str]  # flags to go on with


class Trained(TypedDict):
    event: Literal["trained"]
    metrics: dict[str, Any]  # the step's line of `metrics.jsonl`


class Saved(TypedDict):
    event: Literal["saved"]
    step: int
    folder: str
    final: bool  # the result, as against a checkpoint


class Answer(TypedDict):
    event: Literal["answer"]
    value: Any


Blame = Literal["build", "machine", "input", "internal"]
"""Whose fault a failure is: another build may cure only the first. `internal` is a bug of ours."""


class Finished(TypedDict):
    """The last event. A runtime that ends without it has crashed."""

    event: Literal["finished"]
    passed: bool
    blame: Blame | None
    cause: str  # empty when passed
    hint: str  # the next step, where the runtime knows one


Event = (
    Alive | Progress | Facts | CheckStarted | CheckFinished | SwitchedOff | Step | Finished
    | Notice | Planned | Training | Claiming | SetBack | Trained | Saved | Answer
)  # fmt: skip

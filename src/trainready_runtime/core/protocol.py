"""The messages between the manager and the runtime. Both import this, so it uses only the standard library.

The manager starts `python -I -m trainready_runtime verify` and writes one `VerifyJob` to its stdin as JSON,
or `... train FILE` with a `TrainJob` in that file, since torchrun's workers have no stdin.
`... export` reads one `ExportStep` a line, and replies to each with an `Answer`, until its stdin ends.
The runtime answers on descriptor 1 with one event a line: `{"format": 1, "event": NAME, ...}`.
"""

from __future__ import annotations

from typing import Any, Literal, Protocol, TypedDict

VLLM = "TRAINREADY_VLLM"  # a variable that holds, as JSON, the `command` of vLLM's worker and its `variables`
IMAGE_FOLDERS = "TRAINREADY_IMAGE_FOLDERS"  # a variable: a JSON list of the only folders to read images from
FORMAT = 1
PYTHON_FLAGS = ("-I", "-X", "utf8")
MERGED_HINT = "`--format merged` writes it as safetensors, for transformers or vLLM"

Device = Literal["cpu", "cuda", "rocm", "xpu", "mps"]
Feature = Literal["triton", "fused_attention", "bf16", "four_bit", "delta_net", "experts"]
"""An optional feature, which has a fallback."""
Status = Literal["passed", "failed", "skipped"]
BenchFamily = Literal["llama", "qwen3.5", "gemma4", "moe"]


class _VerifyExtras(TypedDict, total=False):
    specimen: str | None  # a folder for the trained built-in model: `smoke.gguf`, and last `smoke.json`


class VerifyJob(_VerifyExtras):
    format: int
    device: Device
    archs: list[str]  # of the planned GPUs, as `gfx1100` or `sm_90`; empty where they are not known
    model: str | None  # a Hub name or a folder; None for the built-in tiny model
    disabled: dict[Feature, str]  # features not to try, each with the reason
    bench: BenchFamily | None  # also time training on this family, once all has passed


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


ExportStepName = Literal[
    "open",
    "write_adapter",
    "write_merged",
    "write_gguf",
    "write_gguf_adapter",
    "write_projector",
    "add_image_size",
    "modelfile",
    "questions",
    "compare",
    "image_question",
    "compare_image",
    "compare_folder",
    "compare_gguf",
    "compare_projector",
    "repository",
    "push",
]


class ExportStep(TypedDict):
    """A call of a method of `ExportSteps`."""

    format: int
    step: ExportStepName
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
    """An exported model's reply to a prompt."""

    tokens: list[int]  # the prompt and the greedy answer
    best: dict[str, list[tuple[int, float]]]  # by position: the top next tokens, with their logits


class Comparison(TypedDict):
    """Deviations are root mean squares, in units of the spread of the trained model's logits."""

    positions: int
    same_tokens: int
    worst_miss: float  # how far below the trained model's own choice it ranks one of the export's
    deviation: float
    base_deviation: float | None  # from the model without the adapter
    adapter_effect: float | None  # between those two models


class Outcome(TypedDict):
    """The answer of a step that an export can do without, and whose failure does not end the runtime."""

    value: Any
    failure: tuple[str, Blame, str] | None  # its cause, what is to blame, and a hint


class ExportSteps(Protocol):
    """The steps of an export that need torch or a tokenizer. Arguments and results are JSON values."""

    def open(self, source: ExportSource) -> dict[str, Any]:
        """Describes the model to export, without reading its weights. It must be the first step."""

    def write_adapter(self, folder: str) -> None:
        """Writes the adapter in PEFT's format."""

    def write_merged(self, folder: str, kind: str | None, *, base: bool = False) -> None:
        """Writes the merged model as safetensors of dtype `kind`. With `base`, leaves the adapter out."""

    def write_gguf(self, path: str, kind: str, name: str, *, base: bool = False) -> None:
        """Writes the merged model as GGUF. With `base`, leaves the adapter out."""

    def write_gguf_adapter(self, path: str, kind: str, name: str) -> None:
        """Writes the adapter as a GGUF LoRA."""

    def write_projector(self, path: str, kind: str, name: str) -> Outcome:
        """Writes the merged vision tower as llama.cpp's `mmproj` file."""

    def add_image_size(self, converted: str, path: str) -> Outcome:
        """Copies a projector from llama.cpp's converter to `path`, with the run's image size."""

    def modelfile(self, file: str, projector: str | None = None, *, needs_projector: bool = False) -> str:
        """Returns an Ollama Modelfile for the GGUF file. A projector that is not needed is commented out."""

    def questions(self) -> dict[str, Any]:
        """Returns the prompts and texts for the parity check."""

    def compare(self, replies: list[Reply]) -> Comparison:
        """Compares an exported model's replies to those prompts with the trained model."""

    def image_question(self) -> Outcome:
        """Returns the image and the prompt for the check of a projector."""

    def compare_image(self, reply: Reply, prompt_tokens: int, tolerance: float) -> Outcome:
        """Compares llama.cpp's reply to that prompt with the trained model. `reply` has no prompt tokens."""

    def compare_folder(self, folder: str, *, on_image: bool = False) -> Comparison:
        """Compares an exported adapter or merged model with the trained model."""

    def compare_gguf(self, path: str) -> Comparison:
        """Compares a GGUF file with the trained model, by running its tensors in transformers."""

    def compare_projector(self, model: str, path: str) -> Outcome:
        """Does the same on an image, for a GGUF file and its projector."""

    def repository(self, name: str) -> str:
        """Returns the full name of the Hub repository to push to."""

    def push(self, name: str, files: dict[str, str], card: str, *, public: bool) -> str:
        """Uploads the files and the model card, and returns the repository's URL."""


class Alive(TypedDict):
    """A heartbeat, sent every second. When the write fails, the runtime knows that the manager is gone."""

    event: Literal["alive"]


class Progress(TypedDict):
    """Progress within one check or step, such as a model's download."""

    event: Literal["progress"]
    message: str


class Facts(TypedDict):
    """Fields of the evidence record, sent as soon as they are known. A later value replaces an earlier."""

    event: Literal["facts"]
    facts: dict[str, object]


class CheckStarted(TypedDict):
    """Sent before each check, so that a crash or a hang can be attributed to it."""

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
    """A feature does not work here, and the run continues with its fallback."""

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
    """A warning, such as truncated rows, or a retry after running out of memory."""

    event: Literal["notice"]
    message: str


class SampleImage(TypedDict):
    name: str  # its path or URL as the data gives it, or `embedded image`
    width: int  # upright, before any scaling
    height: int
    start: int  # the position of its first token
    tokens: int
    marker: str  # the text that stands for those tokens in `pieces`


class _SampleExtras(TypedDict, total=False):
    images: list[SampleImage]  # only in a sample that has any


class Sample(_SampleExtras):
    where: str  # such as `data.jsonl, line 3`
    label: str  # `chosen` or `rejected` in a pair, else empty
    tokens: int
    trained_tokens: int
    pieces: list[tuple[str, bool]]  # the text as the model sees it, and whether each piece is trained


class _ImageReport(TypedDict, total=False):
    """Only data with images has these fields."""

    images: int  # in all examples together
    image_tokens: int  # the part of `tokens` that stands for them
    image_size: int  # the bound in force, in pixels


class DataReport(_ImageReport):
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
    fingerprint: str  # of the tokens, their masks and the images


class Stage(TypedDict):
    """An earlier run that trained the model. Only `folder` is known of an adapter from elsewhere."""

    folder: str  # as it was then; the later run does not need it
    steps: int | None
    settings: dict[str, Any] | None
    max_length: int | None
    data_fingerprint: str | None


class MixedSource(TypedDict):
    """A source of the training data, where `--data-weights` is given."""

    name: str
    examples: int  # to train on
    share: float  # of each epoch's examples
    passes: float  # how often the whole run draws each example, on average


class RunPlan(TypedDict):
    stages: list[Stage]  # before this run, oldest first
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
    dequantized_from: str | None  # the checkpoint's format, where transformers must unpack it to 16 bits
    trained_modules: list[str]  # with adapters, by their names within a layer; empty for `full`
    frozen_modules: list[str]  # vision and audio towers, and the routers beside adapted experts
    trained_token_rows: list[str]  # new or untrained tokens whose embedding and LM head rows are trained too
    added_tokens: list[str]  # those of `--add-tokens`
    resized_vocabulary: int | None  # the embedding's rows, if it has more than the base model's
    data: DataReport
    mix: list[MixedSource]  # empty without `--data-weights`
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
    expected_step_seconds: float | None  # a rough estimate, where the planner has measured the device
    disk_bytes: int  # of weights that each forward and each backward pass reads from disk
    host_memory_bytes: int  # that each process takes for offloading; 0 without it
    free_memory_bytes: int


class Planned(TypedDict):
    """Sent once, before the weights are loaded."""

    event: Literal["planned"]
    plan: RunPlan
    samples: list[Sample]


class Training(TypedDict):
    """The training loop starts. From now on the runtime watches the stop file."""

    event: Literal["training"]
    after_step: int  # 0, or the checkpoint's


class Claiming(TypedDict):
    """A step has succeeded, so an earlier run may be overwritten. The runtime waits for its `attempt`."""

    event: Literal["claiming"]


class SetBack(TypedDict):
    """The run has diverged, and its newest checkpoint may have been deleted. A failure follows."""

    event: Literal["set_back"]
    saved_step: int  # of the checkpoint that is left, or 0
    cure: list[str]  # flags to retry with


class Trained(TypedDict):
    event: Literal["trained"]
    metrics: dict[str, Any]  # the step's line of `metrics.jsonl`


class Saved(TypedDict):
    event: Literal["saved"]
    step: int
    folder: str
    final: bool  # the result, not a checkpoint


class Answer(TypedDict):
    event: Literal["answer"]
    value: Any


Blame = Literal["build", "machine", "input", "internal"]
"""What caused a failure. Only for `build` can another build help. `internal` is a bug of ours."""


class Finished(TypedDict):
    """The last event. A runtime that ends without it has crashed."""

    event: Literal["finished"]
    passed: bool
    blame: Blame | None
    cause: str  # empty when passed
    hint: str  # the next step, where the runtime knows one


Event = (
    Alive
    | Progress
    | Facts
    | CheckStarted
    | CheckFinished
    | SwitchedOff
    | Step
    | Finished
    | Notice
    | Planned
    | Training
    | Claiming
    | SetBack
    | Trained
    | Saved
    | Answer
)

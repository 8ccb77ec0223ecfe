"""The request and the report of `eval`. The manager imports this, so it uses only the standard library."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

from trainready_runtime.core.protocol import Device, Feature, Stage

CONFIDENCE = 0.95


class Subject(TypedDict):
    """One of the two models that are compared."""

    name: str  # for display
    model: str  # a Hub name, or a folder with whole weights
    revision: str | None
    adapter: str | None
    four_bit: bool


class EvalRequest(TypedDict):
    tuned: Subject
    base: Subject
    tokenizer: str | None  # a folder, where it is not the tuned model's own
    settings: dict[str, Any]  # fields of `Settings`, with the held-out rows as `data`
    stages: list[Stage]  # that trained the tuned model, its own run included
    samples: int


class EvalJob(TypedDict):
    format: int
    device: Device
    unified_memory: bool
    disabled: dict[Feature, str]
    request: EvalRequest
    scratch: str


class Difference(TypedDict):
    """Tuned minus base, with its confidence interval. A single row gives no interval."""

    value: float
    low: float | None
    high: float | None


class AnswerPair(TypedDict):
    where: str
    prompt: str  # its last message
    images: list[str]  # the names of those in the whole prompt
    expected: str | None
    base: str
    tuned: str


class Overlap(TypedDict):
    """A held-out row that a stage was trained on."""

    where: str
    stage: str  # its folder
    trained_as: str  # the place in that stage's data
    same: Literal["row", "prompt"]  # `prompt` where only the answers differ


class EvalReport(TypedDict):
    rows: int
    tokens: int  # that the loss is averaged over
    base: dict[str, Any]  # `name`, `loss`, `perplexity`, and where they apply `accuracy` and `reward`
    tuned: dict[str, Any]
    difference: dict[str, Difference]
    confidence: float
    pairs_improved: float | None  # the share of pairs whose margin is larger than the base model's
    samples: list[AnswerPair]
    overlap: list[Overlap]
    unchecked_stages: list[str]  # whose training data is gone or has changed
    warnings: list[str]

"""`evaluate`: compares two models on held-out rows, in the calling process."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainready_runtime.core import devices
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.evaluation import CONFIDENCE, AnswerPair, EvalReport, EvalRequest
from trainready_runtime.core.settings import Settings
from trainready_runtime.core.stages import end_tokens_of
from trainready_runtime.data.corpus import Corpus
from trainready_runtime.data.image_rows import ImageOptions
from trainready_runtime.data.processor_files import has_vision_tower, saved_image_size
from trainready_runtime.data.replies import ReplyReader
from trainready_runtime.evaluation.held_out import HeldOut, read_held_out
from trainready_runtime.evaluation.overlap import OverlapFinder
from trainready_runtime.evaluation.scoring import Outputs, Scorer, plan_subject
from trainready_runtime.evaluation.statistics import Measure, difference
from trainready_runtime.models.hub import ModelFiles
from trainready_runtime.models.loading import load_tokenizer
from trainready_runtime.train import row_length
from trainready_runtime.train.callbacks import Callbacks
from trainready_runtime.train.model_plan import ModelPlan
from trainready_runtime.train.objectives.rewards import Reward, load_rewards
from trainready_runtime.train.setup import Hardware

_FEW_ROWS = 30  # below this, a bootstrap's intervals are too narrow


def evaluate(
    request: EvalRequest,
    callbacks: Callbacks,
    *,
    hardware: Hardware,
    scratch: Path | None = None,
    reward_functions: Mapping[str, Callable[..., Any]] | None = None,
) -> EvalReport:
    """Returns the report that `eval --json` prints. It writes only to `scratch`. Raises `Failure`."""
    with ExitStack() as stack:
        stack.enter_context(devices.forked_rng(hardware.world.device))
        stack.enter_context(devices.without_cudnn_attention())
        if scratch is None:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        settings = Settings.from_json(request["settings"])
        rewards = load_rewards(settings.reward, reward_functions)
        return _evaluate(request, settings, rewards, _Warnings(callbacks), hardware, scratch)


class _Warnings(Callbacks):
    """Passes each notice on once, and keeps it for the report."""

    def __init__(self, callbacks: Callbacks) -> None:
        self.callbacks = callbacks
        self.messages: list[str] = []

    def on_progress(self, message: str) -> None:
        self.callbacks.on_progress(message)

    def on_notice(self, message: str) -> None:
        if message not in self.messages:
            self.messages.append(message)
            self.callbacks.on_notice(message)


def _evaluate(
    request: EvalRequest,
    settings: Settings,
    rewards: Sequence[Reward],
    warnings: _Warnings,
    hardware: Hardware,
    scratch: Path,
) -> EvalReport:
    tuned = plan_subject(request["tuned"], settings, hardware, warnings)
    base = plan_subject(request["base"], settings, hardware, warnings)
    tokenizer = _tuned_tokenizer(request, tuned)
    base = _reading_same_tokens(base, tuned, tokenizer, warnings)
    for model in (tuned, base):  # refuses a `--max-length` beyond the model's positions
        row_length.choose_max_length(model.settings, model.config, None)
    limit = min(row_length.model_limit(model.config) for model in (tuned, base))
    after_kto = any((stage["settings"] or {}).get("method") == "kto" for stage in request["stages"])
    trained = Path(request["tuned"]["adapter"] or request["tuned"]["model"])
    image_size = settings.image_size or saved_image_size(trained)
    held_out = read_held_out(
        settings,
        tokenizer,
        limit,
        scratch / "rows",
        warnings,
        samples=request["samples"],
        after_kto=after_kto,
        images=ImageOptions(tuned.files.folder, scratch / "images", image_size),
    )
    _check_rows(held_out, (tuned, base), tokenizer, rewards, warnings)
    finder = OverlapFinder(
        held_out.corpora[0], tokenizer, settings, tuned.files.folder, scratch / "stages", warnings
    )
    overlap, unchecked = finder.search(request["stages"])

    prompts = 0 if held_out.prompts is None else len(held_out.prompts)
    answered = prompts if rewards else min(prompts, request["samples"])
    end_tokens = tuple(dict.fromkeys([*held_out.corpora[-1].end_tokens, *end_tokens_of(trained)]))
    scorer = Scorer(held_out, answered, end_tokens, hardware, warnings, scratch)
    tuned_plan = scorer.plan(tuned)
    base_plan = scorer.plan(base, tell_of_disk=not tuned_plan[1].disk_layers)  # once is enough
    tuned_outputs = scorer.run(*tuned_plan, "tuned")
    after = _measures(held_out, tuned_outputs, tokenizer, rewards)
    base_outputs = scorer.run(*base_plan, "base")
    before = _measures(held_out, base_outputs, tokenizer, rewards)

    rows = len(np.unique(held_out.corpora[0].groups))
    if rows < _FEW_ROWS:
        warnings.on_notice(f"the confidence intervals are only rough with fewer than {_FEW_ROWS} rows")
    return EvalReport(
        rows=rows,
        tokens=int(tuned_outputs.tokens[:, 0].sum()),
        base=_values(request["base"]["name"], before),
        tuned=_values(request["tuned"]["name"], after),
        difference={name: difference(before[name], after[name], settings.seed) for name in after},
        confidence=CONFIDENCE,
        pairs_improved=_pairs_improved(base_outputs, tuned_outputs),
        samples=_samples(held_out.prompts, base_outputs, tuned_outputs, tokenizer, request["samples"]),
        overlap=overlap,
        unchecked_stages=unchecked,
        warnings=warnings.messages,
    )


def _tuned_tokenizer(request: EvalRequest, tuned: ModelPlan) -> Any:
    folder = request["tokenizer"]
    files = ModelFiles(folder, Path(folder), None) if folder else tuned.files
    return load_tokenizer(files, trust_remote_code=tuned.settings.trust_remote_code)


def _reading_same_tokens(
    base: ModelPlan, tuned: ModelPlan, tokenizer: Any, callbacks: Callbacks
) -> ModelPlan:
    """Checks that the base model can read the tuned model's tokens, and gives it those that were added."""
    own = load_tokenizer(base.files, trust_remote_code=base.settings.trust_remote_code)
    known, wanted = own.get_vocab(), tokenizer.get_vocab()
    if base.files != tuned.files and not known.items() <= wanted.items():
        cause = f"`{base.files.name}` has another tokenizer, so its loss cannot be compared"
        raise Failure(cause, blame="input", hint="give `--against` a model of the same family")
    added = tuple(tokenizer.convert_ids_to_tokens(list(range(len(own), len(tokenizer)))))
    if not added or base.settings.from_adapter:
        return base
    callbacks.on_notice(
        f"the base model has never learnt added tokens such as `{added[0]}`, which raises its loss on them"
    )
    return replace(base, settings=replace(base.settings, add_tokens=added)).with_added_tokens(own)


def _check_rows(
    held_out: HeldOut,
    models: Sequence[ModelPlan],
    tokenizer: Any,
    rewards: Sequence[Reward],
    callbacks: Callbacks,
) -> None:
    """Reports what is odd about the rows, and raises for what would fail once the weights are loaded."""
    for corpus in held_out.corpora if rewards else held_out.corpora[:1]:
        for notice in corpus.notices:
            callbacks.on_notice(notice)
    for model in models:
        if held_out.corpora[0].processor and not has_vision_tower(model.files.folder):
            cause = f"the rows have images, and `{model.files.name}` takes only text"
            raise Failure(cause, blame="input", hint="give `--against` a model of the same family")
        for notice in model.notices(tokenizer, held_out.corpora):
            callbacks.on_notice(notice)
    for reward in rewards:
        reward.check_columns(held_out.corpora[-1][0].fields)


def _measures(
    held_out: HeldOut, outputs: Outputs, tokenizer: Any, rewards: Sequence[Reward]
) -> dict[str, Measure]:
    measures = {}
    if held_out.scored is not None:
        # A conversation may be split into several examples, which are not independent.
        _, rows = np.unique(held_out.scored.groups, return_inverse=True)
        sums, counts = (np.bincount(rows, each[:, 0]) for each in (outputs.losses, outputs.tokens))
        measures["loss"] = Measure(sums.astype(np.float64), counts.astype(np.float64))
        measures["perplexity"] = replace(measures["loss"], exponential=True)
    if (margins := _margins(outputs)) is not None:
        measures["accuracy"] = _mean_of(margins > 0)
    if rewards and held_out.prompts is not None:
        scores = _reward_scores(held_out.prompts, outputs.completions, tokenizer, rewards)
        measures["reward"] = _mean_of(np.sum(list(scores.values()), 0))
        if len(scores) > 1:
            measures |= {f"reward/{name}": _mean_of(values) for name, values in scores.items()}
    return measures


def _mean_of(values: Any) -> Measure:
    return Measure(np.asarray(values, np.float64), np.ones(len(values)))


def _margins(outputs: Outputs) -> NDArray[np.float64] | None:
    """Returns each pair's log-probability of the chosen answer, minus that of the rejected one."""
    return outputs.losses[:, 1] - outputs.losses[:, 0] if outputs.losses.shape[1] == 2 else None


def _pairs_improved(base: Outputs, tuned: Outputs) -> float | None:
    before, after = _margins(base), _margins(tuned)
    return None if before is None or after is None else float((after > before).mean())


def _reward_scores(
    prompts: Corpus, completions: list[list[int]], tokenizer: Any, rewards: Sequence[Reward]
) -> dict[str, list[float]]:
    rows, reader = [prompts[index] for index in range(len(prompts))], ReplyReader(tokenizer)
    texts = tokenizer.batch_decode(completions, skip_special_tokens=True)
    replies = list(map(reader.read, [row.examples[0].tokens.tolist() for row in rows], completions))
    return {reward.name: reward.scores([row.fields for row in rows], texts, replies) for reward in rewards}


def _values(name: str, measures: dict[str, Measure]) -> dict[str, Any]:
    values = {metric: measure.value() for metric, measure in measures.items()}
    return {"name": name, "loss": None, "perplexity": None, **values}


def _samples(
    prompts: Corpus | None, base: Outputs, tuned: Outputs, tokenizer: Any, count: int
) -> list[AnswerPair]:
    if prompts is None:
        return []
    samples = []
    for index in range(min(count, len(prompts))):
        fields = prompts[index].fields
        prompt, expected = fields["prompt"], fields.get("answer", fields.get("chosen"))
        samples.append(
            AnswerPair(
                where=prompts.where(index),
                prompt=_last_text(prompt),
                images=[image.name for image in prompts[index].examples[0].images],
                expected=None if expected is None else _last_text(expected),
                base=tokenizer.decode(base.completions[index], skip_special_tokens=True),
                tuned=tokenizer.decode(tuned.completions[index], skip_special_tokens=True),
            )
        )
    return samples


def _last_text(cell: Any) -> str:
    """Returns a cell as text. Of a list of messages, that is the last one's content."""
    is_messages = isinstance(cell, list) and cell and isinstance(cell[-1], dict) and "content" in cell[-1]
    return str(cell[-1]["content"] if is_messages else cell)

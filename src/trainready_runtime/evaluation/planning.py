"""Plans the memory for evaluating one model, and gives advice when it does not fit."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.evaluation.held_out import HeldOut
from trainready_runtime.train import row_length
from trainready_runtime.train.builder import ModelBuilder
from trainready_runtime.train.callbacks import Callbacks
from trainready_runtime.train.memory_planner import with_nominal_disk
from trainready_runtime.train.model_plan import ModelPlan
from trainready_runtime.train.rows import Data, Rows
from trainready_runtime.train.setup import Hardware, Strategies, make_builder


def plan_inference(
    model: ModelPlan,
    held_out: HeldOut,
    hardware: Hardware,
    callbacks: Callbacks,
    scratch: Path,
    tell_of_disk: bool,
) -> tuple[ModelBuilder, MemoryPlan]:
    """Plans the memory for scoring the rows and answering the prompts, with training's planner."""
    strategies = _strategies(model, held_out, hardware)
    max_length = max(int(corpus.lengths.max()) for corpus in held_out.corpora) + model.settings.max_new_tokens
    if not strategies.fits(max_length):
        strategies.allow_disk(max_length, False, scratch)
    backend, planner = strategies.choose(max_length)
    memory = planner.plan()
    if memory.bytes > planner.budget.free:
        hint = planner.more_memory(memory)
        if options := _options_that_fit(model, held_out, hardware):
            hint = f"this would fit: {options}; or {hint}"
        raise planner.refusal(hint)
    if memory.disk_layers and tell_of_disk:
        callbacks.on_notice(planner.disk_cost(memory, scratch, passes="each pass"))
    return make_builder(strategies, backend, planner, callbacks, scratch), memory


def _strategies(model: ModelPlan, held_out: HeldOut, hardware: Hardware) -> Strategies:
    settings = replace(model.settings, method="lora" if held_out.prompts is None else "grpo")
    data = Data(Rows.all_of(held_out.corpora[0]), Rows.all_of(held_out.corpora[-1]))
    if data.processor:
        model = model.with_images()
    return Strategies(settings, hardware, model, data, resumed=False)


def _options_that_fit(model: ModelPlan, held_out: HeldOut, hardware: Hardware) -> str | None:
    """Returns the options with which at least the loss could be measured, if there are any."""
    corpus = held_out.scored
    if corpus is None:
        return None
    scoring = _strategies(model, HeldOut(corpus, None), hardware)
    scoring.budget = with_nominal_disk(scoring.budget)
    flags = [] if held_out.prompts is None else ["--samples 0"]
    if not scoring.fits(int(corpus.lengths.max())):
        if corpus.processor:  # an image cannot be cut
            return None
        examples = len(corpus[0].examples)  # a pair has two, and the limit is on each
        limit = row_length.longest_that_fits(corpus.longest_row, lambda each: scoring.fits(examples * each))
        if limit is None:
            return None
        flags.append(f"--max-length {limit}")
    if not flags:
        return None
    options = " ".join(flags)
    return f"`{options}` without `--reward`" if model.settings.reward else f"`{options}`"

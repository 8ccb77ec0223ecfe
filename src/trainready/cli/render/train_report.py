"""What `train` prints before and after a run: the plan, the samples and the result."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TextIO, cast

from trainready.cli.render import output
from trainready.core.text import memory_size, plural
from trainready.train.curves import Curve, read_curves, share, thinned
from trainready.train.outcome import RunOutcome
from trainready.train.request import TrainRequest
from trainready_runtime.core.protocol import RunPlan, Sample
from trainready_runtime.core.settings import Settings

PLOT_COLUMNS, PLOT_ROWS = 60, 8
SHOWN_TOKENS = 8
QUANTIZATION_CLASSES = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}


def _plan_rows(settings: Settings, plan: RunPlan) -> Iterator[tuple[str, str]]:
    data = plan["data"]
    yield "Model", f"{settings.model} ({plan['model_type']})"
    yield "Path", f"{plan['path']}: {plan['path_reason']}"
    method = settings.method + (f", rank {settings.rank}" if settings.method != "full" else "")
    yield "Method", f"{method}, training {plan['trained_parameters']:,} of {plan['parameters']:,} parameters"
    yield from _trained_rows(plan)
    held_out = f" ({plan['validation_examples']:,} to validate on)" if plan["validation_examples"] else ""
    rows = f"{plural(data['examples'], 'example')}{held_out} from {plural(data['rows'], 'row')}"
    yield "Data", f"{rows}, read as {data['shape']}; chat template: {data['template']}"
    longest = f"the longest example has {data['longest']:,} of at most {plan['max_length']:,}"
    yield "Tokens", f"{data['tokens']:,}, of which {data['trained_tokens']:,} are trained; {longest}"
    flaws = {
        "truncated": data["truncated"],
        "with nothing to learn": data["nothing_to_learn"],
        "bad": data["bad_rows"],
    }
    if any(flaws.values()):
        yield "Rows", ", ".join(f"{count:,} {what}" for what, count in flaws.items() if count)
    batches = f"{plan['steps']:,}, each on {plural(settings.batch_size, 'row')}"
    yield (
        "Steps",
        f"{batches}; {plural(round(plan['epochs'], 2), 'epoch')}; learning rate {plan['learning_rate']:g}",
    )
    many = f", {plan['processes']} processes by {plan['parallel']}" if plan["processes"] > 1 else ""
    quantized = ""
    if plan["four_bit"]:
        quantized = (
            f", 4-bit weights ({plan['quantized_parameters'] / plan['parameters']:.0%} of the model's)"
        )
    yield "Device", f"{plan['device_name']}, {plan['precision']}{quantized}{many}"
    limit = memory_size(plan["free_memory_bytes"])
    capped = plan["free_memory_bytes"] == settings.max_memory
    room = f"about {memory_size(sum(plan['memory'].values()))} of "
    room += f"the {limit} that `--max-memory` allows" if capped else f"{limit} free"
    yield "Memory", f"{room}; {plan['micro_batch_tokens']:,} tokens at a time; {plan['memory_strategy']}"


def _trained_rows(plan: RunPlan) -> Iterator[tuple[str, str]]:
    modules = plan["trained_modules"]
    yield "Trains", f"adapters on {', '.join(modules)}" if modules else "every weight of the language model"
    if tokens := plan["trained_token_rows"]:
        shown = ", ".join(visible(token) for token in tokens[:SHOWN_TOKENS])
        if len(tokens) > SHOWN_TOKENS:
            shown += f" and {len(tokens) - SHOWN_TOKENS:,} more"
        yield "", f"and the embedding and head rows of {shown}, which this model has never learnt"
    if plan["frozen_modules"]:
        yield "Frozen", ", ".join(plan["frozen_modules"])


def show_plan(settings: Settings, plan: RunPlan, stream: TextIO) -> None:
    output.table(_plan_rows(settings, plan), stream)


def show_dry_run(settings: Settings, outcome: RunOutcome) -> None:
    plan = cast("RunPlan", outcome.plan)
    for sample in outcome.samples:
        _show_sample(sample)
    parts = [
        ("", f"{memory_size(size):>9}  {part.replace('_', ' ')}") for part, size in plan["memory"].items()
    ]
    output.table([*_plan_rows(settings, plan), *parts])


def visible(text: str) -> str:
    """With escapes for whatever would move the cursor or hide itself, since that too becomes tokens."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def _show_sample(sample: Sample) -> None:
    title = sample["where"] + (f", {sample['label']}" if sample["label"] else "")
    output.say(f"{visible(title)}: {plural(sample['tokens'], 'token')}, {sample['trained_tokens']:,} trained")
    for text, trained in sample["pieces"]:
        for line in re.findall(r".*\n|.+", text):
            if trained:
                output.say_styled(f"  trained | {visible(line)}", "good")
            else:
                output.say(f"  masked  | {visible(line)}")
    output.say()


def text_plot(curve: Curve) -> list[str]:
    values = [value for _, value in thinned(curve, PLOT_COLUMNS)]
    low, high = min(values), max(values)
    heights = [round(share(value, low, high) * (PLOT_ROWS - 1)) for value in values]
    cell = PLOT_COLUMNS // len(values)
    labels = {0: f"{low:.4g}", PLOT_ROWS - 1: f"{high:.4g}"} if high > low else {heights[0]: f"{low:.4g}"}
    rows = [
        f"{labels.get(row, ''):>10} |" + "".join(("*" if each == row else "").ljust(cell) for each in heights)
        for row in reversed(range(PLOT_ROWS))
    ]
    axis = f" steps {curve[0][0]} to {curve[-1][0]} ".center(cell * len(values), "-")
    return [*map(str.rstrip, rows), f"{'':>10} +{axis}"]


def loading_code(settings: Settings, plan: RunPlan) -> list[str]:
    model_class = plan["model_class"]
    trust = ", trust_remote_code=True" if settings.trust_remote_code else ""
    imports = f"from transformers import {model_class}, AutoTokenizer"
    # From the result, since its chat template may not be the base model's.
    tokenizer = f"tokenizer = AutoTokenizer.from_pretrained({settings.output!r}{trust})"
    if settings.method == "full":
        return [
            imports,
            f"model = {model_class}.from_pretrained({settings.output!r}{trust})",
            tokenizer,
        ]
    unpacked = ""
    if quantization := QUANTIZATION_CLASSES.get(plan.get("dequantized_from") or ""):
        imports += f", {quantization}"
        unpacked = f", quantization_config={quantization}(dequantize=True)"
    return [
        "from peft import PeftModel",
        imports,
        f"base = {model_class}.from_pretrained({settings.model!r}{unpacked}{trust})",
        f"model = PeftModel.from_pretrained(base, {settings.output!r})",
        tokenizer,
    ]


def show_result(order: TrainRequest, outcome: RunOutcome) -> None:
    settings, trained = order.settings, f"Trained for {plural(outcome.steps, 'step')}"
    if not order.folder:
        output.say(f"{trained}. The result is on machine 0.")
        return
    curves = read_curves(order.folder.metrics)
    name = "reward" if "reward" in curves else "loss"  # grpo's loss stays near zero
    if len(curve := curves.get(name, ())) > 1:
        output.say("\n".join(["", f"{name:>10}", *text_plot(curve)]))
        trained += f": the {name} went from {curve[0][1]:.4f} to {curve[-1][1]:.4f}"
    output.say(f"\n{trained}.")
    output.say(f"The {'model' if settings.method == 'full' else 'adapter'} is in {settings.output}")
    output.say("\nTo load it, in `trainready run -- python`:")
    for line in loading_code(settings, cast("RunPlan", outcome.plan)):
        output.say(f"  {line}")

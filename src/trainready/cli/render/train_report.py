"""Prints what `train` shows before and after a run: the plan, the samples and the result."""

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
from trainready_runtime.core.stages import describe_stage

PLOT_COLUMNS, PLOT_ROWS = 60, 8
SHOWN_TOKENS = 8
QUANTIZATION_CLASSES = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}


def _plan_rows(settings: Settings, plan: RunPlan) -> Iterator[tuple[str, str]]:
    yield "Model", f"{settings.model} ({plan['model_type']})"
    if stages := plan.get("stages"):  # older runs do not record them
        yield "After", ", then ".join(map(describe_stage, stages))
    yield "Path", f"{plan['path']}: {plan['path_reason']}"
    method = "full" if settings.method == "full" else f"{settings.method}, rank {settings.rank}"
    yield "Method", f"{method}, training {plan['trained_parameters']:,} of {plan['parameters']:,} parameters"
    if settings.method == "orpo":
        yield "", "its SFT term also trains the chosen example's prompt, which the samples show as masked"
    yield from _trained_rows(plan)
    yield from _data_rows(plan)
    steps = f"{plan['steps']:,} with batch size {settings.batch_size:,}"
    if seconds := plan.get("expected_step_seconds"):
        steps += f", about {seconds:g} s each"
    epochs = plural(round(plan["epochs"], 2), "epoch")
    yield "Steps", f"{steps}; {epochs}; learning rate {plan['learning_rate']:g}"
    yield "Device", _device(plan)
    yield "Memory", _memory(settings, plan)


def _data_rows(plan: RunPlan) -> Iterator[tuple[str, str]]:
    data = plan["data"]
    examples = plural(data["examples"], "example")
    if plan["validation_examples"]:
        examples += f" ({plan['validation_examples']:,} for validation)"
    source = f"{plural(data['rows'], 'row')}, read as {data['shape']}"
    yield "Data", f"{examples} from {source}; chat template: {data['template']}"
    for part in plan.get("mix", ()):  # older runs do not record it
        passes = f"{part['passes']:.3g} passes over its {plural(part['examples'], 'example')}"
        yield "", f"{100 * part['share']:.3g}% from {part['name']}: {passes}"
    longest = f"the longest example has {data['longest']:,} of at most {plan['max_length']:,}"
    yield "Tokens", f"{data['tokens']:,}, of which {data['trained_tokens']:,} are trained; {longest}"
    if "images" in data:
        each = plural(round(data["image_tokens"] / data["images"]), "token")
        yield (
            "Images",
            f"{data['images']:,} at `--image-size {data['image_size']}`, with {each} each on average",
        )
    problems = {
        "truncated": data["truncated"],
        "with no tokens to train on": data["nothing_to_learn"],
        "unreadable": data["bad_rows"],
    }
    if any(problems.values()):
        yield "Rows", ", ".join(f"{count:,} {what}" for what, count in problems.items() if count)


def _device(plan: RunPlan) -> str:
    parts = [plan["device_name"], plan["precision"]]
    if plan["four_bit"]:
        parts.append(
            f"4-bit weights ({plan['quantized_parameters'] / plan['parameters']:.0%} of the model's)"
        )
    if plan["processes"] > 1:
        parts.append(f"{plan['processes']} processes with {plan['parallel']}")
    return ", ".join(parts)


def _memory(settings: Settings, plan: RunPlan) -> str:
    needed, limit = memory_size(sum(plan["memory"].values())), memory_size(plan["free_memory_bytes"])
    if plan["free_memory_bytes"] == settings.max_memory:
        usage = f"about {needed} of the {limit} that `--max-memory` allows"
    elif plan["free_memory_bytes"] == settings.max_host_memory:
        usage = f"about {needed} of the {limit} that `--max-host-memory` allows"
    else:
        usage = f"about {needed} of {limit} free"
    if host_bytes := plan.get("host_memory_bytes"):  # older runs do not record it
        usage += f", and {memory_size(host_bytes)} of host memory"
    return f"{usage}; micro-batches of up to {plan['micro_batch_tokens']:,} tokens; {plan['memory_strategy']}"


def _trained_rows(plan: RunPlan) -> Iterator[tuple[str, str]]:
    modules = plan["trained_modules"]
    yield "Trains", f"adapters on {', '.join(modules)}" if modules else "every weight of the language model"
    if tokens := plan["trained_token_rows"]:
        shown = ", ".join(visible(token) for token in tokens[:SHOWN_TOKENS])
        if len(tokens) > SHOWN_TOKENS:
            shown += f" and {len(tokens) - SHOWN_TOKENS:,} more"
        yield "", f"and the embedding and head rows of {shown}, which are untrained in this model"
    if size := plan.get("resized_vocabulary"):
        yield "", f"the vocabulary grows to {size:,} tokens"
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
    """Escapes unprintable characters. They become tokens too, so the user should see them."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def _show_sample(sample: Sample) -> None:
    title = sample["where"] + (f", {sample['label']}" if sample["label"] else "")
    output.say(f"{visible(title)}: {plural(sample['tokens'], 'token')}, {sample['trained_tokens']:,} trained")
    markers = {image["marker"] for image in sample.get("images", ())}
    for text, trained in sample["pieces"]:
        if text in markers:
            output.say(f"  image   | {visible(text)}")
            continue
        for line in re.findall(r".*\n|.+", text):
            if trained:
                output.say_styled(f"  trained | {visible(line)}", "good")
            else:
                output.say(f"  masked  | {visible(line)}")
    output.say()


def text_plot(curve: Curve) -> list[str]:
    """Returns the lines of an ASCII plot."""
    values = [value for _, value in thinned(curve, PLOT_COLUMNS)]
    low, high = min(values), max(values)
    heights = [round(share(value, low, high) * (PLOT_ROWS - 1)) for value in values]
    point_width = PLOT_COLUMNS // len(values)
    labels = {0: f"{low:.4g}", PLOT_ROWS - 1: f"{high:.4g}"} if high > low else {heights[0]: f"{low:.4g}"}
    lines = []
    for row in reversed(range(PLOT_ROWS)):
        points = "".join(("*" if height == row else "").ljust(point_width) for height in heights)
        lines.append(f"{labels.get(row, ''):>10} |{points}".rstrip())
    axis = f" steps {curve[0][0]} to {curve[-1][0]} ".center(point_width * len(values), "-")
    return [*lines, f"{'':>10} +{axis}"]


def loading_code(settings: Settings, plan: RunPlan) -> list[str]:
    """Returns the lines of Python that load the run's result."""
    model_class = plan["model_class"]
    trust = ", trust_remote_code=True" if settings.trust_remote_code else ""
    name, auto_class = (
        ("processor", "AutoProcessor") if "images" in plan["data"] else ("tokenizer", "AutoTokenizer")
    )
    imports = f"from transformers import {model_class}, {auto_class}"
    # The tokenizer comes from the result, because its chat template may not be the base model's.
    tokenizer = f"{name} = {auto_class}.from_pretrained({settings.output!r}{trust})"
    if settings.method == "full":
        return [
            imports,
            f"model = {model_class}.from_pretrained({settings.output!r}{trust})",
            tokenizer,
        ]
    dequantize = ""
    if quantization := QUANTIZATION_CLASSES.get(plan.get("dequantized_from") or ""):
        imports += f", {quantization}"
        dequantize = f", quantization_config={quantization}(dequantize=True)"
    size = plan.get("resized_vocabulary")
    resize = [f"base.resize_token_embeddings({size}, mean_resizing=False)"] if size else []
    return [
        "from peft import PeftModel",
        imports,
        f"base = {model_class}.from_pretrained({settings.model!r}{dequantize}{trust})",
        *resize,
        f"model = PeftModel.from_pretrained(base, {settings.output!r})",
        tokenizer,
    ]


def show_result(request: TrainRequest, outcome: RunOutcome) -> None:
    settings, trained = request.settings, f"Trained for {plural(outcome.steps, 'step')}"
    if not request.folder:
        output.say(f"{trained}. The result is on machine 0.")
        return
    curves = read_curves(request.folder.metrics)
    name = "reward" if "reward" in curves else "loss"  # grpo's loss stays near zero
    curve = curves.get(name, [])
    if len(curve) > 1:
        output.say("\n".join(["", f"{name:>10}", *text_plot(curve)]))
        trained += f": the {name} went from {curve[0][1]:.4f} to {curve[-1][1]:.4f}"
    output.say(f"\n{trained}.")
    output.say(f"The {'model' if settings.method == 'full' else 'adapter'} is in {settings.output}")
    output.say("\nTo load it, in `trainready run -- python`:")
    plan = cast("RunPlan", outcome.plan)
    for line in loading_code(settings, plan):
        output.say(f"  {line}")
    if plan["four_bit"]:
        output.say("The run's base model was in 4 bits, so on a 16-bit one the answers differ somewhat.")
    if "images" in plan["data"]:
        output.say("If the processor asks for torchvision, run `trainready add torchvision`.")

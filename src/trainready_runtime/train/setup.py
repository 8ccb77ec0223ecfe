"""All that is settled before the weights are loaded. `--dry-run` ends here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from trainready_kernels import reference_operations, triton_operations
from trainready_runtime.backends.base import Sampling
from trainready_runtime.backends.engine.autotune import choose_products
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core import devices
from trainready_runtime.core.devices import DTYPE_NAMES, Compute
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.fingerprints import model_fingerprint
from trainready_runtime.core.protocol import RunPlan, TrainJob
from trainready_runtime.core.settings import Settings
from trainready_runtime.jobs.channel import Channel
from trainready_runtime.models import families
from trainready_runtime.models.hub import fetch_weights, find_model
from trainready_runtime.models.loading import load_tokenizer
from trainready_runtime.ops.attention import Attention
from trainready_runtime.ops.attention_autotune import choose_attention
from trainready_runtime.train import row_length
from trainready_runtime.train.builder import ModelBuilder, choose_route
from trainready_runtime.train.checkpoints import Checkpoint
from trainready_runtime.train.distributed import World
from trainready_runtime.train.fp8 import require_fp8
from trainready_runtime.train.memory_planner import MemoryPlanner, measure_room
from trainready_runtime.train.model_plan import ModelPlan, plan_model
from trainready_runtime.train.objectives.base import DPO, SFT
from trainready_runtime.train.objectives.grpo import Grpo
from trainready_runtime.train.objectives.rewards import load_rewards
from trainready_runtime.train.objectives.vllm import VllmPlan, plan_vllm
from trainready_runtime.train.rows import Data, Reader, Rows, require_same_data, share_of_longest
from trainready_runtime.train.schedule import Schedule
from trainready_runtime.train.workload import describe_work, row_tokens

_DPO_BETA = 0.1


@dataclass(frozen=True)
class Preparation:
    builder: ModelBuilder
    tokenizer: Any
    training: Rows
    validation: Rows
    schedule: Schedule
    objective: SFT
    fitting: MemoryPlanner
    memory: MemoryPlan
    max_length: int
    vllm: VllmPlan | None = None

    def summary(self, world: World, model: ModelPlan) -> RunPlan:
        builder, work, config = self.builder, self.fitting.work, model.config
        kernels = (
            "our PyTorch operations" if builder.operations == reference_operations() else "our Triton kernels"
        )
        why = families.why_generic(config, builder.settings.targets)
        reasons = {
            "engine": f"{kernels}, packed examples and our own backward pass",
            "patched": f"{kernels} and packed examples, inside transformers' model",
            "generic": f"transformers' own code, as {why}",
        }
        extras = {
            "one attention kernel for all examples": builder.attention.packed,
            "cuDNN's attention": builder.attention.cudnn_length,
            "the adapters' products are fused": builder.products and builder.products.fused,
            "vLLM draws the answers": self.vllm,
            "slower than our own backward pass, which cannot train token rows": (
                builder.route == "patched" and model.token_rows
            ),
        }
        return RunPlan(
            model_revision=builder.files.revision,
            model_fingerprint=None if builder.files.revision else model_fingerprint(builder.files.folder),
            model_type=config.model_type,
            path="generic" if builder.route == "generic" else "fast",
            path_reason="; ".join([reasons[builder.route], *(what for what, has in extras.items() if has)]),
            device_name=devices.device_name(world.device),
            precision=builder.precision,
            four_bit=builder.four_bit,
            parameters=work.parameters,
            trained_parameters=work.updated_parameters,
            quantized_parameters=model.quantized_parameters,
            model_class=model.model_class,
            dequantized_from=model.dequantized_from,
            trained_modules=model.trained_modules,
            frozen_modules=model.frozen_modules,
            trained_token_rows=self.tokenizer.convert_ids_to_tokens(list(model.token_rows)),
            data=self.training.corpus.report,
            validation_examples=len(self.validation),
            max_length=self.max_length,
            steps=self.schedule.steps,
            epochs=round(self.schedule.steps / self.schedule.epoch_steps, 3),
            learning_rate=self.schedule.peak_rate,
            processes=world.size,
            parallel=None if world.size == 1 else "fsdp" if builder.sharded else "ddp",
            micro_batch_tokens=self.memory.tokens,
            memory_strategy=self.memory.describe(work.layers),
            memory=self.memory.parts,
            free_memory_bytes=self.fitting.room.free,
        )


def prepare_run(
    job: TrainJob, world: World, channel: Channel, resumed: Checkpoint | None
) -> tuple[Preparation, RunPlan]:
    settings = Settings.from_json(job["settings"])
    trust = settings.trust_remote_code
    rewards = load_rewards(settings.reward)
    files = find_model(
        settings.model,
        channel.progress,
        trust_remote_code=trust,
        revision=resumed.model_revision if resumed else None,
        already_trained=resumed is not None,
    )
    checkpoint = resumed.folder(Path(settings.output)) if resumed else None
    model = plan_model(files, settings, job["disabled"], checkpoint)
    config, four_bit = model.config, model.four_bit

    tokenizer = load_tokenizer(files, trust_remote_code=trust)
    reader = Reader(settings, tokenizer, Path(job["scratch"], str(world.rank)), channel.progress, resumed)
    max_length = row_length.choose_max_length(settings, config, resumed)
    default_length = not settings.max_length and not resumed
    data = reader.read(max_length)
    require_same_data(data.training.corpus, world)
    if default_length:
        ways = "shorten those rows, or take a model with a longer context"
        row_length.require_most_rows_whole(data.corpora, max_length, "the model takes", ways)
    for notice in model.notices(tokenizer, data.corpora):
        channel.notice(notice)
    for reward in rewards:
        reward.check_columns(data.training.corpus[0].fields)

    compute = Compute(
        world.device, _precision(job, settings, world.device), "fused_attention" not in job["disabled"]
    )
    route = choose_route(config, settings, world.device, token_rows=bool(model.token_rows))
    triton = world.device.type not in ("cpu", "mps") and "triton" not in job["disabled"]
    attention = Attention() if route == "generic" else _attention(compute, config, data.training, settings)
    room = measure_room(
        compute, world, settings.max_memory, unified=job["unified_memory"], packed_attention=attention.packed
    )
    computing = {
        "itemsize": compute.dtype.itemsize,
        "four_bit": four_bit,
        "generic": route == "generic",
        "triton": triton,
    }

    def fitting_at(limit: int) -> MemoryPlanner:
        work = describe_work(settings, world, data, model.sizes | computing, limit)
        engine = route == "engine" and not model.token_rows
        return _divided(MemoryPlanner(work, room, settings, engine, resumed is not None), world)

    if not resumed:
        # Only the weights show which tokens were never learnt. A run that cannot fit downloads none.
        can_fit = fitting_at(max_length).fits() or (default_length and _memory_limit(fitting_at, data))
        if can_fit and not job["dry_run"]:
            fetch_weights(files, channel.progress)
        model = model.with_untrained_tokens(tokenizer, data.training.corpus, channel.notice)
    fitting = fitting_at(max_length)
    if default_length and not fitting.fits() and (limit := _memory_limit(fitting_at, data)):
        max_length, data = limit, reader.read(limit)
        ways = fitting.advice(fitting.plan())
        row_length.require_most_rows_whole(data.corpora, limit, "the free memory allows", ways)
        channel.notice(f"the free memory allows rows of up to {limit:,} tokens")
        fitting = fitting_at(limit)
    for corpus in data.corpora:
        for notice in corpus.notices:
            channel.notice(notice)
    work, training = fitting.work, data.training
    vllm, fitting = plan_vllm(fitting, files.folder, compute, world.size, channel)
    sharded = fitting.work.shards > 1

    operations = triton_operations() if triton else reference_operations()
    route = choose_route(config, settings, world.device, sharded=sharded, token_rows=bool(model.token_rows))
    if settings.fp8:
        require_fp8(compute, operations, route, four_bit=four_bit)
        if world.device.type == "cpu":
            channel.notice("a CPU only imitates FP8, which is slower than training without `--fp8`")
    devices.limit_memory(world.device, fitting.room.free)  # before the one trial that takes much
    products = None
    if route == "engine":
        products = choose_products(
            compute, operations.passes, work, families.activation(config.get_text_config())
        )
    objective = SFT()
    if settings.method == "dpo":
        objective = DPO(_DPO_BETA if settings.beta is None else settings.beta)
    elif settings.method == "grpo":
        sampling = Sampling(settings.max_new_tokens, settings.temperature, training.corpus.end_tokens)
        objective = Grpo(tokenizer, rewards, settings.generations, sampling, settings.beta or 0.0)
    builder = ModelBuilder(
        files, settings, compute, operations, attention, route, four_bit, sharded, products, model.token_rows
    )
    preparation = Preparation(
        builder, tokenizer, training, data.validation, Schedule(settings, len(training), work.hidden),
        objective, fitting, fitting.plan(resumed.micro_batch_tokens if resumed else None), max_length, vllm,
    )  # fmt: skip
    return preparation, preparation.summary(world, model)


def _precision(job: TrainJob, settings: Settings, device: torch.device) -> torch.dtype:
    fallback = "fp32" if device.type == "cpu" else "fp16"
    usual = "bf16" if "bf16" not in job["disabled"] and devices.has_bf16(device) else fallback
    return {name: dtype for dtype, name in DTYPE_NAMES.items()}[settings.precision or usual]


def _attention(compute: Compute, config: Any, rows: Rows, settings: Settings) -> Attention:
    read = int(rows.lengths.max()) - 1  # an example's last token is only predicted
    return choose_attention(compute, config, read if share_of_longest(rows, settings) > 0.5 else None)


def _memory_limit(fitting_at: Callable[[int], MemoryPlanner], data: Data) -> int | None:
    """A limit on the rows' length at which the run fits, where only a few rows are longer."""
    longest_row = max(corpus.longest_row for corpus in data.corpora)
    limit = row_length.longest_that_fits(longest_row, lambda tokens: fitting_at(tokens).fits())
    if limit is None:
        return None
    longer = data.training.corpus.lengths > row_tokens(fitting_at(limit).settings, limit)
    return limit if longer.mean() <= row_length.MOST_CUT else None


def _divided(whole: MemoryPlanner, world: World) -> MemoryPlanner:
    """FSDP where it is asked for, or where one device cannot hold the model."""
    settings = whole.settings
    possible = not whole.work.four_bit and settings.method != "grpo" and settings.optimizer == "adamw"
    if settings.parallel == "fsdp" and not possible:
        cause = "FSDP cannot divide 4-bit weights or an 8-bit optimizer, nor draw answers for grpo"
        raise Failure(cause, blame="input", hint="leave out `--parallel fsdp`")
    if world.size == 1 or not possible or settings.parallel == "ddp":
        return whole
    divided = replace(whole, work=replace(whole.work, shards=world.size), engine=False)
    return divided if settings.parallel == "fsdp" or not whole.fits() else whole

"""Describes a prepared run as the `RunPlan` that is shown to the user and stored in `run.json`."""

from __future__ import annotations

from typing import Literal

from trainready_kernels import reference_operations
from trainready_runtime.core import devices
from trainready_runtime.core.fingerprints import model_fingerprint
from trainready_runtime.core.protocol import RunPlan
from trainready_runtime.train.preparation import PreparedRun

# A forward pass takes about half a step. DPO adds one for the reference, and KTO two more for the KL.
_STEP_TIME_FACTORS = {"dpo": 1.5, "kto": 2.5}


def summarize(run: PreparedRun) -> RunPlan:
    builder, model, work = run.builder, run.model, run.planner.work
    parallel: Literal["ddp", "fsdp"] | None = None
    if run.world.size > 1:
        parallel = "fsdp" if builder.sharded else "ddp"
    epochs = run.schedule.steps / run.schedule.epoch_steps
    return RunPlan(
        stages=run.earlier_stages,
        model_revision=builder.files.revision,
        model_fingerprint=None if builder.files.revision else model_fingerprint(builder.files.folder),
        model_type=model.config.model_type,
        path="generic" if builder.backend_name == "generic" else "fast",
        path_reason="; ".join([_describe_backend(run), *_describe_extras(run)]),
        device_name=devices.device_name(run.world.device),
        precision=builder.precision,
        four_bit=builder.four_bit,
        parameters=work.parameters,
        trained_parameters=work.updated_parameters,
        quantized_parameters=model.quantized_parameters(engine=builder.backend_name == "engine"),
        model_class=model.model_class,
        dequantized_from=model.dequantized_from,
        trained_modules=model.trained_modules,
        frozen_modules=model.frozen_modules,
        trained_token_rows=run.tokenizer.convert_ids_to_tokens(list(model.token_rows)),
        added_tokens=list(run.settings.add_tokens),
        resized_vocabulary=work.vocabulary if work.vocabulary > model.base_vocabulary else None,
        data=run.training.corpus.report,
        mix=run.schedule.mix.describe(epochs) if run.schedule.mix else [],
        validation_examples=len(run.validation),
        max_length=run.max_length,
        steps=run.schedule.steps,
        epochs=round(epochs, 3),
        learning_rate=run.schedule.peak_rate,
        processes=run.world.size,
        parallel=parallel,
        micro_batch_tokens=run.memory.tokens,
        memory_strategy=run.memory.describe(work),
        memory=run.memory.parts,
        expected_step_seconds=_expected_step_seconds(run),
        disk_bytes=run.memory.disk_bytes,
        host_memory_bytes=run.memory.host_bytes,
        free_memory_bytes=run.planner.budget.free,
    )


def _expected_step_seconds(run: PreparedRun) -> float | None:
    """Returns the planner's estimate, if it rests on measured rates. It knows nothing of GRPO's sampling."""
    measured = run.world.device.type == "cuda" or run.memory.disk_layers
    if not measured or not run.memory.step_seconds or run.settings.method == "grpo":
        return None
    factor = _STEP_TIME_FACTORS.get(run.settings.method, 1.0)
    return float(f"{factor * run.memory.step_seconds:.2g}")


def _describe_backend(run: PreparedRun) -> str:
    if run.builder.backend_name == "generic":
        return f"transformers' own code, because {run.model.why_generic}"
    uses_triton = run.builder.operations != reference_operations()
    kernels = "our Triton kernels" if uses_triton else "our PyTorch operations"
    if run.builder.backend_name == "engine":
        return f"{kernels}, packed examples and our own backward pass"
    return f"{kernels} and packed examples, inside transformers' model"


def _describe_extras(run: PreparedRun) -> list[str]:
    builder, extras = run.builder, []
    if builder.attention.packed:
        extras.append("variable-length attention")
    if builder.attention.uses_cudnn:
        extras.append("cuDNN's attention")
    if builder.lora_ops and builder.lora_ops.fused:
        extras.append("fused LoRA matmuls")
    if run.vllm:
        extras.append("vLLM generates the completions")
    return extras

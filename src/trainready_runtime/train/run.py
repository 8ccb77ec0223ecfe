"""`train`: a whole training run, in the calling process."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from trainready_runtime.core import devices, ownership, run_files
from trainready_runtime.core.errors import Failure, is_out_of_memory
from trainready_runtime.core.protocol import RunPlan
from trainready_runtime.core.settings import Settings
from trainready_runtime.models import hub
from trainready_runtime.train import checkpoints, rank_consistency, resuming
from trainready_runtime.train.callbacks import Callbacks
from trainready_runtime.train.checkpoints import Checkpoint
from trainready_runtime.train.distributed import World
from trainready_runtime.train.metrics import require_reporters
from trainready_runtime.train.objectives.rewards import load_rewards
from trainready_runtime.train.plan_summary import summarize
from trainready_runtime.train.preparation import PreparedRun, prepare_run
from trainready_runtime.train.session import Session
from trainready_runtime.train.setup import Hardware

SAMPLES = 3  # how many tokenized examples `on_plan` gets


@dataclass(frozen=True)
class TrainResult:
    status: Literal["planned", "stopped", "finished"]  # `planned` after a dry run
    plan: RunPlan
    step: int  # the last one trained, including those before a resumed checkpoint
    metrics: list[dict[str, float]] = field(default_factory=list)  # of each step that this call trained


def train(
    settings: Settings,
    callbacks: Callbacks,
    *,
    hardware: Hardware,
    resume: bool = False,
    dry_run: bool = False,
    scratch: Path | None = None,
    reward_functions: Mapping[str, Callable[..., Any]] | None = None,
) -> TrainResult:
    """Trains, and saves checkpoints, metrics and the result in `settings.output`. Raises `Failure`.

    The caller validates the settings, and deals with an earlier run in the output folder (see
    `Callbacks.claim_output`). `scratch` is an empty folder for tokenized data; by default a temporary one.
    `reward_functions` has the functions that entries of `settings.reward` stand for, in a call from Python.
    """
    require_reporters(settings.report_to)
    with ExitStack() as stack:
        stack.enter_context(devices.forked_rng(hardware.world.device))
        stack.enter_context(devices.without_cudnn_attention())
        if scratch is None:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))

        _require_same_on_all_ranks(
            hardware.world, settings, rank_consistency.requested(settings, dry_run=dry_run)
        )
        resumed = _find_checkpoint(settings, hardware.world, callbacks, resume=resume)
        rewards = load_rewards(settings.reward, reward_functions)
        run = prepare_run(
            settings, hardware, callbacks, rewards, resumed=resumed, dry_run=dry_run, scratch=scratch
        )
        plan = summarize(run)
        inputs = _check_run(run, plan, callbacks)
        if dry_run:
            return _report_dry_run(run, plan, callbacks)
        return _train(run, plan, inputs, callbacks, scratch)


def _require_same_on_all_ranks(world: World, settings: Settings, options: rank_consistency.Options) -> None:
    rank_consistency.require_same(world.gather((settings.node_rank, options)))


def _find_checkpoint(
    settings: Settings, world: World, callbacks: Callbacks, *, resume: bool
) -> Checkpoint | None:
    resumed = checkpoints.newest(Path(settings.output)) if resume else None
    if any(other != resumed for other in world.gather(resumed)):
        hint = "put `--output` on shared storage, or copy the folder to each machine, and give all `--resume`"
        raise Failure("the machines do not see the same checkpoint", blame="input", hint=hint)
    if resume and not resumed:
        callbacks.on_notice("there is no checkpoint to resume from, so this run starts from step 1")
    return resumed


def _check_run(run: PreparedRun, plan: RunPlan, callbacks: Callbacks) -> resuming.Inputs:
    """Runs the checks that need no weights. Returns the fingerprints of the model and the data."""
    settings, resumed = run.settings, run.resumed
    resolved = rank_consistency.resolved(plan, run.validation.corpus.report["fingerprint"])
    _require_same_on_all_ranks(run.world, settings, resolved)

    columns = resuming.column_fingerprints(run.training.corpus) if run.rewards else {}
    inputs = resuming.Inputs(plan["model_fingerprint"], plan["data"]["fingerprint"], columns)
    if resumed:
        resuming.require_same_model(resumed, inputs, settings.model)
        resuming.require_same_tokens(resumed, plan, settings, callbacks.on_notice)
        resuming.require_same_columns(resumed, inputs, run.rewards)
    for reward in run.rewards:
        if warning := reward.try_on_sample(run.training.corpus[0].fields, settings.generations):
            callbacks.on_notice(warning)
    if resumed and resumed.step > plan["steps"]:
        cause = f"the checkpoint is at step {resumed.step}, past the {plan['steps']} steps that are asked for"
        raise Failure(cause, blame="input", hint=f"give `--max-steps {resumed.step}` or more")
    return inputs


def _report_dry_run(run: PreparedRun, plan: RunPlan, callbacks: Callbacks) -> TrainResult:
    callbacks.on_plan(plan, run.training.corpus.samples(SAMPLES))
    if not run.fits:
        refusal = run.planner.refusal()
        callbacks.on_notice(f"{refusal.cause}; {refusal.hint}")
    if run.resumed:
        callbacks.on_notice(f"the run would resume after step {run.resumed.step}")
    return TrainResult("planned", plan, run.resumed.step if run.resumed else 0)


def _train(
    run: PreparedRun, plan: RunPlan, inputs: resuming.Inputs, callbacks: Callbacks, scratch: Path
) -> TrainResult:
    if not run.fits:
        raise run.planner.refusal()
    _require_scratch_space(scratch, run.planner.scratch_bytes(run.memory) * run.world.local_size)
    output = Path(run.settings.output)
    tokenizer_files: list[str] = []
    if run.world.rank == 0:
        tokenizer_files = _tokenizer_files(run, scratch / "tokenizer")
        if ownership.has_record(output):  # otherwise `claim_output` first has to record which files are ours
            checkpoints.require_replaceable(output, tokenizer_files)
    hub.fetch_weights(run.builder.files, callbacks.on_progress)
    if run.world.rank == 0:
        _require_disk_space(output, plan, run.settings)
    callbacks.on_plan(plan, run.training.corpus.samples(SAMPLES))

    def claim_output() -> None:
        callbacks.claim_output()
        output.mkdir(parents=True, exist_ok=True)
        checkpoints.require_replaceable(output, tokenizer_files)

    callbacks.on_progress("loading the model")
    try:
        with Session(run, inputs, callbacks, claim_output) as session:
            finished = session.train()
    except Exception as error:
        if is_out_of_memory(error):  # not in a forward or backward pass, so a smaller micro-batch won't help
            raise run.planner.shortage(run.memory) from error
        raise
    return TrainResult("finished" if finished else "stopped", plan, session.last_step, session.history)


def _tokenizer_files(run: PreparedRun, scratch: Path) -> list[str]:
    """Returns the names of the tokenizer's and the processor's files. Only saving them tells those."""
    run.save_tokenizer_and_processor(scratch)
    return ownership.files_in(scratch)


def _require_scratch_space(scratch: Path, needed: int) -> None:
    if needed and needed > (free := shutil.disk_usage(scratch).free):
        cause = (
            f"the weights that are read from disk need {needed / 1e6:,.1f} MB in {scratch.parent}, "
            f"which has {free / 1e6:,.1f} MB free"
        )
        hint = "free some space, or use a larger disk: for `TRAINREADY_HOME`, or from Python for `TMPDIR`"
        raise Failure(cause, blame="machine", hint=hint)


def _require_disk_space(output: Path, plan: RunPlan, settings: Settings) -> None:
    """Requires space for the checkpoints that are kept, and for one more while it is written."""
    bytes_per_parameter = 6 if settings.optimizer == "adamw-8bit" else 12  # fp32 weight and two moments
    checkpoint = plan["trained_parameters"] * bytes_per_parameter
    if settings.method == "full":  # frozen parts, such as a vision tower, are saved too
        checkpoint += 4 * (plan["parameters"] - plan["trained_parameters"])
    needed = checkpoint * (checkpoints.KEPT + 1 - len(run_files.saved_steps(output)))
    existing = next(path for path in (output, *output.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        cause = f"checkpoints need {needed / 1e6:,.1f} MB, and {output} has {free / 1e6:,.1f} MB free"
        raise Failure(cause, blame="machine", hint="free some space, or put `--output` on a larger disk")

"""One training job, from the manager's word to its outcome."""

from __future__ import annotations

import json
import os
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from trainready_runtime.core import imports, ownership, run_files
from trainready_runtime.core.errors import Failure, is_out_of_memory
from trainready_runtime.core.protocol import RunPlan, TrainJob
from trainready_runtime.core.settings import Settings
from trainready_runtime.jobs.channel import Channel
from trainready_runtime.train import checkpoints, rank_consistency
from trainready_runtime.train.metrics import require_reporters

if TYPE_CHECKING:
    from trainready_runtime.train.resuming import Inputs
    from trainready_runtime.train.setup import Preparation

SAMPLES = 3


def train(job: TrainJob, channel: Channel) -> None:
    settings = Settings.from_json(job["settings"])
    channel.quiet = os.environ.get("LOCAL_RANK", "0") != "0"
    require_reporters(settings.report_to)
    # A scheduler sends this to every process, and not only to the manager.
    signal.signal(signal.SIGTERM, lambda *_: Path(job["stop_file"]).touch())
    foreign_code = settings.trust_remote_code or any(".py" in reward.lower() for reward in settings.reward)
    imports.import_for_training(
        job["device"], job["disabled"], unified=job["unified_memory"], foreign_code=foreign_code
    )
    carry_out(job, channel)


def carry_out(job: TrainJob, channel: Channel) -> None:
    from trainready_runtime.core import devices
    from trainready_runtime.models import hub
    from trainready_runtime.train.distributed import World
    from trainready_runtime.train.objectives.grpo import Grpo
    from trainready_runtime.train.session import Session
    from trainready_runtime.train.setup import prepare_run

    settings = Settings.from_json(job["settings"])
    output = Path(settings.output)
    resumed = checkpoints.newest(output) if job["resume"] else None
    devices.avoid_cudnn_attention()
    world = World.join(job["device"])
    rank_consistency.require_same(
        world.gather((settings.node_rank, rank_consistency.asked(settings, dry_run=job["dry_run"])))
    )
    if any(other != resumed for other in world.gather(resumed)):
        hint = (
            "put `--output` on storage that they share, or copy the folder to each, and give all `--resume`"
        )
        raise Failure("the machines do not see the same checkpoint", blame="input", hint=hint)
    if job["resume"] and not resumed:
        channel.notice("there is no checkpoint to resume from, so this run starts from step 1")
    run, plan = prepare_run(job, world, channel, resumed)
    found = rank_consistency.found(plan, run.validation.corpus.report["fingerprint"])
    rank_consistency.require_same(world.gather((settings.node_rank, found)))
    inputs = _checked_inputs(run, plan, resumed, channel)
    for reward in run.objective.rewards if isinstance(run.objective, Grpo) else ():
        if warning := reward.try_out(run.training.corpus[0].fields, settings.generations):
            channel.notice(warning)
    refusal = run.fitting.refusal() if run.memory.bytes > run.fitting.room.free else None
    if refusal and not job["dry_run"]:
        raise refusal
    if resumed and resumed.step > plan["steps"]:
        cause = f"the checkpoint is at step {resumed.step}, past the {plan['steps']} steps that are asked for"
        raise Failure(cause, blame="input", hint=f"give `--max-steps {resumed.step}` or more")
    tokenizer_files: list[str] = []
    if world.rank == 0 and not job["dry_run"]:
        tokenizer_files = _tokenizer_files(run, Path(job["scratch"], "tokenizer"))
        if ownership.has_record(output):  # else the manager has yet to find out which files are ours
            checkpoints.require_replaceable(output, tokenizer_files)
    if not job["dry_run"]:
        hub.fetch_weights(run.builder.files, channel.progress)
        if world.rank == 0:
            _require_disk(output, plan, settings)
    channel.send({"event": "planned", "plan": plan, "samples": run.training.corpus.samples(SAMPLES)})
    if job["dry_run"]:
        if refusal:
            channel.notice(f"{refusal.cause}; {refusal.hint}")
        if resumed:
            channel.notice(f"the run would go on after step {resumed.step}")
        return

    def claim() -> None:
        _claim_folder(output, job["attempt"], channel)
        checkpoints.require_replaceable(output, tokenizer_files)

    channel.progress("loading the model")
    try:
        with Session(run, inputs, world, channel, resumed, claim) as session:
            session.train(Path(job["stop_file"]))
    except Exception as error:
        if is_out_of_memory(error):  # outside a step's passes, where a smaller micro-batch is no cure
            raise run.fitting.shortage(run.memory) from error
        raise


def _checked_inputs(
    run: Preparation, plan: RunPlan, resumed: checkpoints.Checkpoint | None, channel: Channel
) -> Inputs:
    """Fingerprint what the run trains from, and refuse to resume from anything else."""
    from trainready_runtime.train import resuming
    from trainready_runtime.train.objectives.grpo import Grpo

    settings = run.builder.settings
    rewards = run.objective.rewards if isinstance(run.objective, Grpo) else ()
    columns = resuming.column_fingerprints(run.training.corpus) if rewards else {}
    inputs = resuming.Inputs(plan["model_fingerprint"], plan["data"]["fingerprint"], columns)
    if resumed:
        resuming.require_same_model(resumed, inputs, settings.model)
        resuming.require_same_tokens(resumed, plan, settings, channel.notice)
        resuming.require_same_columns(resumed, inputs, rewards)
    return inputs


def _tokenizer_files(run: Preparation, scratch: Path) -> list[str]:
    """The names that the tokenizer will be saved under. Only saving it tells."""
    run.tokenizer.save_pretrained(scratch)
    return ownership.files_in(scratch)


def _require_disk(output: Path, plan: RunPlan, settings: Settings) -> None:
    """Two checkpoints stand while a third is written."""
    checkpoint = plan["trained_parameters"] * (6 if settings.optimizer == "adamw-8bit" else 12)
    if settings.method == "full":  # frozen parts, such as a vision tower, are saved too
        checkpoint += 4 * (plan["parameters"] - plan["trained_parameters"])
    needed = checkpoint * (checkpoints.KEPT + 1 - len(run_files.saved_steps(output)))
    free = shutil.disk_usage(next(path for path in (output, *output.parents) if path.exists())).free
    if needed > free:
        cause = f"checkpoints need {needed / 1e6:,.1f} MB, and {output} has {free / 1e6:,.1f} MB free"
        raise Failure(cause, blame="machine", hint="free some space, or put `--output` on a larger disk")


def _claim_folder(output: Path, attempt: str, channel: Channel) -> None:
    """The manager first clears away what `--overwrite` replaces."""
    channel.send({"event": "claiming"})
    while True:
        with suppress(OSError, ValueError):
            if json.loads((output / "run.json").read_bytes()).get("attempt") == attempt:
                return
        time.sleep(0.05)

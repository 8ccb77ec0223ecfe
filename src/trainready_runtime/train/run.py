"""One training job, from the manager's word to its outcome."""

from __future__ import annotations

import json
import os
import shutil
import signal
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from trainready_runtime import imports
from trainready_runtime.channel import Channel
from trainready_runtime.failures import Failure, is_out_of_memory
from trainready_runtime.protocol import RunPlan, TrainJob
from trainready_runtime.settings import Settings
from trainready_runtime.train import agreement, checkpoints
from trainready_runtime.train.records import require_reporters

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
    from trainready_runtime.train import devices, hub
    from trainready_runtime.train.grpo import Grpo
    from trainready_runtime.train.preparation import prepare_run
    from trainready_runtime.train.session import Session
    from trainready_runtime.train.team import Team

    settings = Settings.from_json(job["settings"])
    resumed = checkpoints.newest(Path(settings.output)) if job["resume"] else None
    devices.avoid_cudnn_attention()
    team = Team.join(job["device"])
    agreement.require_same(
        team.gather((settings.node_rank, agreement.asked(settings, dry_run=job["dry_run"])))
    )
    if len(set(team.gather(resumed))) > 1:
        hint = (
            "put `--output` on storage that they share, or copy the folder to each, and give all `--resume`"
        )
        raise Failure("the machines do not see the same checkpoint", blame="input", hint=hint)
    if job["resume"] and not resumed:
        channel.notice("there is no checkpoint to resume from, so this run starts from step 1")
    run, plan = prepare_run(job, team, channel, resumed)
    found = agreement.found(plan, run.validation.corpus.report["fingerprint"])
    agreement.require_same(team.gather((settings.node_rank, found)))
    for reward in run.objective.rewards if isinstance(run.objective, Grpo) else ():
        if warning := reward.try_out(run.training.corpus[0].fields, settings.generations):
            channel.notice(warning)
    refusal = run.fitting.refusal() if run.memory.bytes > run.fitting.room.free else None
    if refusal and not job["dry_run"]:
        raise refusal
    if resumed and resumed.step > plan["steps"]:
        cause = f"the checkpoint is at step {resumed.step}, past the {plan['steps']} steps that are asked for"
        raise Failure(cause, blame="input", hint=f"give `--max-steps {resumed.step}` or more")
    if not job["dry_run"]:
        hub.fetch_weights(run.blueprint.files, channel.progress)
        if team.rank == 0:
            _require_disk(Path(settings.output), plan, settings)
    channel.send({"event": "planned", "plan": plan, "samples": run.training.corpus.samples(SAMPLES)})
    if job["dry_run"]:
        if refusal:
            channel.notice(f"{refusal.cause}; {refusal.hint}")
        if resumed:
            channel.notice(f"the run would go on after step {resumed.step}")
        return

    channel.progress("loading the model")
    try:
        claim = partial(_claim_folder, Path(settings.output), job["attempt"], channel)
        with Session(run, team, channel, resumed, claim) as session:
            session.train(Path(job["stop_file"]))
    except Exception as error:
        if is_out_of_memory(error):  # outside a step's passes, where a smaller micro-batch is no cure
            raise run.fitting.shortage(run.memory) from error
        raise


def _require_disk(output: Path, plan: RunPlan, settings: Settings) -> None:
    """Two checkpoints stand while a third is written."""
    checkpoint = plan["trained_parameters"] * (6 if settings.optimizer == "adamw-8bit" else 12)
    needed = checkpoint * (checkpoints.KEPT + 1 - len(list(output.glob("checkpoints/step-*"))))
    free = shutil.disk_usage(next(path for path in (output, *output.parents) if path.exists())).free
    if needed > free:
        cause = f"checkpoints need {needed / 1e9:.2f} GB, and {output} has {free / 1e9:.2f} GB free"
        raise Failure(cause, blame="machine", hint="free some space, or put `--output` on a larger disk")


def _claim_folder(output: Path, attempt: str, channel: Channel) -> None:
    """The manager first clears away what `--overwrite` replaces."""
    channel.send({"event": "claiming"})
    while True:
        with suppress(OSError, ValueError):
            if json.loads((output / "run.json").read_bytes()).get("attempt") == attempt:
                return
        time.sleep(0.05)

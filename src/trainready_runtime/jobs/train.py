"""The training job: sets up the process, calls `train`, and turns its callbacks into events."""

from __future__ import annotations

import hashlib
import json
import os
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainready_runtime.core import imports
from trainready_runtime.core.evaluation import EvalJob
from trainready_runtime.core.events import Events, finite
from trainready_runtime.core.protocol import RunPlan, Sample, TrainJob
from trainready_runtime.core.settings import Settings
from trainready_runtime.jobs.channel import Channel
from trainready_runtime.train.callbacks import Callbacks
from trainready_runtime.train.metrics import require_reporters

if TYPE_CHECKING:
    import torch


def import_libraries(job: TrainJob | EvalJob, settings: Settings) -> None:
    """Imports torch and the model libraries for this job's device."""
    has_reward_file = any(".py" in reward.lower() for reward in settings.reward)
    imports.import_for_training(
        job["device"],
        job["disabled"],
        unified=job["unified_memory"],
        external_code=settings.trust_remote_code or has_reward_file,
    )


def train(job: TrainJob, channel: Channel) -> None:
    settings = Settings.from_json(job["settings"])
    channel.quiet = os.environ.get("LOCAL_RANK", "0") != "0"
    require_reporters(settings.report_to)  # before the slow imports
    # A cluster's scheduler sends SIGTERM to every process, not only to the manager.
    signal.signal(signal.SIGTERM, lambda *_: Path(job["stop_file"]).touch())
    import_libraries(job, settings)

    from trainready_runtime.train import run
    from trainready_runtime.train.distributed import World
    from trainready_runtime.train.setup import Hardware

    run.train(
        settings,
        _ManagedCallbacks(job, channel),
        hardware=Hardware(World.join(job["device"]), job["unified_memory"], job["disabled"]),
        resume=job["resume"],
        dry_run=job["dry_run"],
        scratch=Path(job["scratch"]),
    )


class EventCallbacks(Callbacks):
    """Sends an event for each callback."""

    def __init__(self, events: Events) -> None:
        self.events = events

    def on_progress(self, message: str) -> None:
        self.events.progress(message)

    def on_notice(self, message: str) -> None:
        self.events.notice(message)

    def on_plan(self, plan: RunPlan, samples: list[Sample]) -> None:
        self.events.send({"event": "planned", "plan": plan, "samples": samples})

    def on_train_begin(self, after_step: int) -> None:
        self.events.send({"event": "training", "after_step": after_step})

    def on_step(self, metrics: Mapping[str, float]) -> None:
        line = {name: finite(value) for name, value in metrics.items()}
        self.events.send({"event": "trained", "metrics": line})

    def on_save(self, step: int, folder: Path, *, final: bool) -> None:
        self.events.send({"event": "saved", "step": step, "folder": str(folder), "final": final})

    def on_divergence(self, saved_step: int, retry_flags: list[str]) -> None:
        self.events.send({"event": "set_back", "saved_step": saved_step, "cure": retry_flags})

    def claim_output(self) -> None:
        self.events.send({"event": "claiming"})


class _ManagedCallbacks(EventCallbacks):
    """For a process that the manager started: the manager writes `run.json` and the stop file."""

    def __init__(self, job: TrainJob, events: Events) -> None:
        super().__init__(events)
        self._job = job
        self._output = Path(job["settings"]["output"])

    def on_memory_budget(self, device: torch.device, budget_bytes: int) -> None:
        from trainready_runtime.core.devices import limit_memory

        limit_memory(device, budget_bytes)

    def claim_output(self) -> None:
        """Waits until the manager has deleted what `--overwrite` replaces, and has written `run.json`."""
        super().claim_output()
        while True:
            with suppress(OSError, ValueError):
                if _run_record(self._output).get("attempt") == self._job["attempt"]:
                    return
            time.sleep(0.05)

    def should_stop(self) -> bool:
        return Path(self._job["stop_file"]).exists()

    def run_id(self) -> str:
        return run_id_of(self._output)


def run_id_of(output: Path) -> str:
    """Returns an ID that a run keeps when it is resumed, and that changes when it is overwritten."""
    created = _run_record(output)["created"]
    return hashlib.sha256(f"{output}{created}".encode()).hexdigest()[:12]


def _run_record(output: Path) -> Any:
    return json.loads((output / "run.json").read_bytes())

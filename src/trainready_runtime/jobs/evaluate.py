"""The `eval` job: sets up the process, calls `evaluate`, and sends its report as an answer."""

from __future__ import annotations

from pathlib import Path

from trainready_runtime.core.evaluation import EvalJob
from trainready_runtime.core.settings import Settings
from trainready_runtime.jobs.channel import Channel
from trainready_runtime.jobs.train import EventCallbacks, import_libraries


def evaluate(job: EvalJob, channel: Channel) -> None:
    import_libraries(job, Settings.from_json(job["request"]["settings"]))

    from trainready_runtime.core.devices import torch_device
    from trainready_runtime.evaluation import run
    from trainready_runtime.train.distributed import World
    from trainready_runtime.train.setup import Hardware

    hardware = Hardware(World(torch_device(job["device"], 0)), job["unified_memory"], job["disabled"])
    report = run.evaluate(
        job["request"], EventCallbacks(channel), hardware=hardware, scratch=Path(job["scratch"])
    )
    channel.send({"event": "answer", "value": report})

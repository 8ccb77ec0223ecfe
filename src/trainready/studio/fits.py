"""Has the runtime's memory planner say, in the background, what each listed model needs."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any

from trainready.core.errors import Interrupted, TrainreadyError
from trainready.core.home import Home
from trainready.studio import inspection, stamps
from trainready.studio.jobs import problem
from trainready.train import launch
from trainready_runtime.core.host_limits import read_host_limits
from trainready_runtime.core.inspection import MemoryJob

Models = dict[str, Path | None]
"""The folder of each name, or None if only the Hub has the model."""


def memory_job(environment: launch.Environment, home: Home, models: Models) -> MemoryJob:
    candidate, host_bytes = environment.record.candidate, read_host_limits().usable_bytes
    gpus = launch.gpus_of(environment, home)
    # Each GPU of a run holds the whole model, so the smallest decides.
    device_bytes = min((gpu.memory_bytes for gpu in gpus if gpu.memory_bytes), default=host_bytes)
    return MemoryJob(
        job="memory",
        models={name: str(folder) if folder else None for name, folder in models.items()},
        device=candidate.backend,
        unified_memory=candidate.backend == "mps" or any(gpu.unified_memory for gpu in gpus),
        disabled=candidate.disabled | environment.evidence.switched_off,
        precision=environment.evidence.dtype or "fp32",
        device_bytes=device_bytes,
        host_bytes=host_bytes,
    )


class Fits:
    """Keeps each answer while its model's configuration and the environment stay the same."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._lock = threading.Lock()
        self._answers: dict[str, dict[str, Any]] = {}  # by stamp
        self._worker: threading.Thread | None = None
        self._stop = threading.Event()

    def of(self, models: Models) -> dict[str, dict[str, Any] | None]:
        """Returns each model's answer, or None while it is being worked out. Callers poll."""
        environment_stamp = stamps.environment_stamp(self._home)
        keys = {
            name: stamps.stamp([folder / "config.json"] if folder else [], name, environment_stamp)
            for name, folder in models.items()
        }
        with self._lock:
            known = {name: self._answers.get(key) for name, key in keys.items()}
            missing = {name: models[name] for name, answer in known.items() if answer is None}
            if missing and not (self._worker and self._worker.is_alive()):
                environment = launch.verified_environment(self._home)
                self._stop = threading.Event()
                arguments = (environment, missing, keys, self._stop)
                self._worker = threading.Thread(target=self._plan, args=arguments, daemon=True)
                self._worker.start()
        return known

    def forget_failures(self) -> None:
        """Lets failures be tried again, since a login or the network may have mended them."""
        with self._lock:
            self._answers = {key: answer for key, answer in self._answers.items() if not answer["problem"]}

    def stop(self) -> None:
        self._stop.set()

    def _plan(
        self, environment: launch.Environment, models: Models, keys: dict[str, str], stop: threading.Event
    ) -> None:
        pending = list(models)
        try:
            job = memory_job(environment, self._home, models)
            for answer in inspection.answers(environment, job, {}, stop):
                self._store(keys[pending.pop(0)], answer)
        except Interrupted:
            return
        except (TrainreadyError, OSError) as error:
            fault = problem(error) if isinstance(error, TrainreadyError) else {"message": str(error)}
            for name in pending:
                self._store(keys[name], {"ways": [], "problem": fault})

    def _store(self, key: str, answer: dict[str, Any]) -> None:
        with self._lock:
            self._answers[key] = answer

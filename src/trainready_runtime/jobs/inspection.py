"""The jobs behind studio's form. Showing a table imports no torch, so it is quick."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trainready_runtime.core import imports
from trainready_runtime.core.errors import as_failure
from trainready_runtime.core.inspection import LeastMemory, MemoryJob, Table, TablesJob
from trainready_runtime.core.protocol import Finished
from trainready_runtime.core.proxies import mend_environment
from trainready_runtime.core.settings import Settings
from trainready_runtime.jobs.channel import Channel


def _tables(job: TablesJob, scratch: Path) -> Iterator[Table]:
    os.environ["USE_TORCH"] = "0"  # or `datasets` would import it

    from trainready_runtime.data.preview import preview

    settings = Settings.from_json(job["settings"])
    for source in job["sources"]:
        yield preview(source, settings, scratch, one_of_many=job["one_of_many"])


def _memory(job: MemoryJob, scratch: Path) -> Iterator[LeastMemory]:
    imports.import_torch()
    imports.import_model_libraries()

    from trainready_runtime.train.least_memory import least_memory

    for name in job["models"]:
        yield least_memory(name, job, scratch)


def main() -> None:
    mend_environment()
    channel = Channel.take_stdout()
    job = json.loads(sys.stdin.buffer.read())
    scratch = Path(tempfile.gettempdir())  # the manager's, which removes it
    outcome = Finished(event="finished", passed=True, blame=None, cause="", hint="")
    try:
        for value in _tables(job, scratch) if job["job"] == "tables" else _memory(job, scratch):
            channel.send({"event": "answer", "value": value})
    except Exception as error:
        failure = as_failure(error)
        outcome.update(
            {"passed": False, "blame": failure.blame, "cause": failure.cause, "hint": failure.hint}
        )
    channel.send(outcome)


if __name__ == "__main__":
    main()
